#pragma once

// Finds, among many accesses, those that conflict with another one, without trying them all.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "manyrank/sim/access.h"

namespace manyrank::sim {

// Up to this many accesses are quicker to try one by one than to search.
inline constexpr std::size_t kFewAccesses = 16;

// Sorts accesses into groups of one kind and similar size, and each group by address. An access can
// overlap only those of a group that begin inside it, or less than twice the scale before it.
struct SearchKey {
  bool writes = false;
  std::uint64_t scale = 0;  // the size, rounded down to a power of two
  std::uint64_t begin = 0;

  static SearchKey of(const Access& access) {
    return {access.writes, std::bit_floor(access.size), static_cast<std::uint64_t>(access.begin)};
  }
  auto operator<=>(const SearchKey&) const = default;
};

// Calls `visit` on each entry of a sorted container that may conflict with the access, until it
// returns true. `seek` gives the first entry that is not below a key, and `key_of` an entry's key.
template <typename Iterator>
bool any_candidate(const Access& access, Iterator end, const auto& seek, const auto& key_of,
                   const auto& visit) {
  const auto begin = static_cast<std::uint64_t>(access.begin);
  // Reads sort first, and a read skips them.
  for (Iterator entry = seek(SearchKey{.writes = !access.writes}); entry != end;) {
    const SearchKey group = key_of(*entry);
    const SearchKey first{group.writes, group.scale, begin - std::min(begin, 2 * group.scale)};
    const SearchKey last{group.writes, group.scale, begin + access.size};
    for (entry = seek(first); entry != end && key_of(*entry) < last; ++entry) {
      if (visit(*entry)) return true;
    }
    entry = seek(SearchKey{group.writes, group.scale + 1});
  }
  return false;
}

inline std::vector<Access> sorted_for_search(std::vector<Access> accesses) {
  if (accesses.size() > kFewAccesses) std::ranges::sort(accesses, {}, &SearchKey::of);
  return accesses;
}

// Whether one of `some` conflicts with one of `sorted`, which comes from sorted_for_search().
inline bool conflict(std::span<const Access> some, std::span<const Access> sorted) {
  const auto seek = [&](const SearchKey& key) {
    return std::ranges::lower_bound(sorted, key, {}, &SearchKey::of);
  };
  return std::ranges::any_of(some, [&](const Access& one) {
    const auto conflicts = [&](const Access& other) { return one.conflicts_with(other); };
    return sorted.size() <= kFewAccesses
               ? std::ranges::any_of(sorted, conflicts)
               : any_candidate(one, sorted.end(), seek, &SearchKey::of, conflicts);
  });
}

}  // namespace manyrank::sim
