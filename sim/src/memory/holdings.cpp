#include "memory/holdings.h"

#include <algorithm>
#include <map>

namespace manyrank::sim {

std::uint64_t Holdings::add(const Allocation& request, std::int64_t bytes) {
  live_[++last_number_] = {bytes, request.site, request.role, request.is_in_backward};
  return last_number_;
}

void Holdings::remove(std::uint64_t number, bool is_in_backward) {
  Holding holding = live_.extract(number).mapped();
  if (is_in_backward && !holding.is_from_backward && holding.role == MemoryRole::temporary) {
    holding.role = MemoryRole::activation;
  }
  for (Mark& mark : marks_) {
    if (number <= mark.last_number) mark.freed_since.push_back(holding);
  }
}

void Holdings::set_role(std::uint64_t number, MemoryRole role) { live_.at(number).role = role; }

void Holdings::mark(Moment moment) {
  Mark& mark = marks_.at(static_cast<std::size_t>(moment));
  mark.last_number = last_number_;
  mark.freed_since.clear();
}

HeldMemory Holdings::at(Moment moment) const {
  constexpr std::size_t kMostLines = 5;
  const Mark& mark = marks_.at(static_cast<std::size_t>(moment));
  HeldMemory held;
  std::map<SiteId, std::int64_t> by_site;
  const auto count = [&](const Holding& holding) {
    held.by_role.at(static_cast<std::size_t>(holding.role)) += holding.bytes;
    if (holding.site != SiteId{}) by_site[holding.site] += holding.bytes;
  };
  std::ranges::for_each(mark.freed_since, count);
  for (const auto& [number, holding] : live_) {
    if (number <= mark.last_number) count(holding);
  }
  for (const auto& [site, bytes] : by_site) held.lines.push_back({site, bytes});
  std::ranges::stable_sort(held.lines, std::greater(), &HeldMemory::Line::bytes);
  held.lines.resize(std::min(held.lines.size(), kMostLines));
  return held;
}

}  // namespace manyrank::sim
