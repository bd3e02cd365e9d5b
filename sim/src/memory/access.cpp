#include "manyrank/sim/access.h"

#include <algorithm>
#include <utility>

namespace manyrank::sim {
namespace {

// Where each run begins, in rising order.
std::vector<Address> starts_of(const Access& access) {
  std::vector<Address> starts{access.begin};
  if (!access.pattern) return starts;
  for (const Pattern::Axis& axis : access.pattern->axes) {
    const std::uint64_t count = axis.picks.empty() ? axis.count : axis.picks.size();
    for (const Address outer : std::exchange(starts, {})) {
      for (std::uint64_t i = 0; i < count; ++i) {
        starts.push_back(outer + axis.stride * (axis.picks.empty() ? i : axis.picks[i]));
      }
    }
  }
  if (!std::ranges::is_sorted(starts)) std::ranges::sort(starts);
  return starts;
}

std::uint64_t run_of(const Access& access) {
  return access.pattern ? access.pattern->run : access.size;
}

}  // namespace

bool Access::shares_a_byte_with(const Access& other) const {
  const std::vector<Address> ours = starts_of(*this);
  const std::vector<Address> theirs = starts_of(other);
  for (auto one = ours.begin(), two = theirs.begin(); one != ours.end() && two != theirs.end();) {
    if (*one + run_of(*this) <= *two) {
      ++one;
    } else if (*two + run_of(other) <= *one) {
      ++two;
    } else {
      return true;
    }
  }
  return false;
}

}  // namespace manyrank::sim
