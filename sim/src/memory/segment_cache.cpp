#include "memory/segment_cache.h"

#include <bit>
#include <vector>

#include "manyrank/sim/heap.h"

namespace manyrank::sim {
namespace {

constexpr std::uint64_t kMebibyte = std::uint64_t{1} << 20U;
constexpr std::uint64_t kLargestSmallBlock = kMebibyte;
constexpr std::uint64_t kSmallSegment = 2 * kMebibyte;
// Blocks below the first size share a segment of the second. Others get one of their own.
constexpr std::uint64_t kLeastLoneBlock = 10 * kMebibyte;
constexpr std::uint64_t kSharedSegment = 20 * kMebibyte;
// A multiple of both page sizes, and far more than a device has.
constexpr std::uint64_t kExpandableSegment = kSharedSegment << 20U;

constexpr std::uint64_t round_up(std::uint64_t size, std::uint64_t step) {
  return (size + step - 1) / step * step;
}

std::uint64_t block_size_for(const Allocation& request) {
  const std::uint64_t divisions = request.settings.roundup_power2_divisions;
  if (divisions <= 1 || request.size <= Heap::kGranule * divisions)
    return Heap::rounded(request.size);
  return round_up(request.size, std::bit_floor(request.size) / divisions);
}

std::uint64_t segment_size_for(std::uint64_t block) {
  if (block <= kLargestSmallBlock) return kSmallSegment;
  return block < kLeastLoneBlock ? kSharedSegment : round_up(block, kSmallSegment);
}

bool keeps_rest_apart(std::uint64_t size, std::uint64_t rest, const AllocatorSettings& settings) {
  if (size <= kLargestSmallBlock || settings.expandable_segments) return rest >= Heap::kGranule;
  return size < settings.max_split_size && rest > kLargestSmallBlock;
}

}  // namespace

std::optional<SegmentCache::Block> SegmentCache::allocate(const Allocation& request,
                                                          const Reserve& reserve, bool is_tight) {
  const std::uint64_t size = block_size_for(request);
  Allocation plain = request;
  plain.settings.expandable_segments &= !is_tight;
  Pool& pool = pool_for(plain, size);
  std::optional<Place> place = best_fit(pool, size, plain.settings);
  if (!place && pool.page != 0) {
    place = expand(pool, size, reserve);
  } else if (!place) {
    const std::uint64_t segment = is_tight ? size : segment_size_for(size);
    if (reserve(segment)) place = add_segment(pool, segment, State::free);
  }
  if (!place) return std::nullopt;
  if (keeps_rest_apart(size, (*place)->second.size - size, plain.settings)) split(*place, size);
  set_state(*place, State::used);
  return Block{(*place)->first, (*place)->second.size};
}

void SegmentCache::free(std::uint64_t address) { set_state(ranges_.find(address), State::free); }

std::uint64_t SegmentCache::release_idle() {
  const std::uint64_t released = idle_bytes_;
  for (auto& [key, pool] : pools_) {
    for (const auto& [size, address] : std::vector(pool.free.begin(), pool.free.end())) {
      auto place = ranges_.find(address);
      const Block idle = idle_part(place);
      if (idle.size == 0) continue;
      if (pool.page == 0) {
        list(place, false);
        ranges_.erase(place);
        --segments_;
        continue;
      }
      if (idle.address != address) place = split(place, idle.address - address);
      if (idle.size != place->second.size) split(place, idle.size);
      set_state(place, State::unreserved);
    }
  }
  return released;
}

void SegmentCache::end_graph_pool(std::uint64_t graph_pool) {
  for (auto& [key, pool] : pools_) {
    if (key.graph_pool != graph_pool || !std::exchange(pool.is_kept, false)) continue;
    for (const auto& [size, address] : pool.free) {
      idle_bytes_ += idle_part(ranges_.find(address)).size;
    }
  }
}

SegmentCache::Pool& SegmentCache::pool_for(const Allocation& request, std::uint64_t size) {
  const PoolKey key{request.stream, request.graph_pool, size <= kLargestSmallBlock,
                    request.settings.expandable_segments};
  const auto [entry, is_new] = pools_.try_emplace(key);
  Pool& pool = entry->second;
  if (!is_new) return pool;
  pool.is_kept = key.graph_pool != 0;
  if (key.is_expandable) {
    pool.page = key.is_small ? kSmallSegment : kSharedSegment;
    add_segment(pool, kExpandableSegment, State::unreserved);
  }
  return pool;
}

// A block that can grow into unreserved pages counts as that much larger.
std::optional<SegmentCache::Place> SegmentCache::best_fit(const Pool& pool, std::uint64_t size,
                                                          const AllocatorSettings& settings) {
  auto best = pool.free.lower_bound({size, 0});
  if (best == pool.free.end()) return std::nullopt;
  const auto reach = [&](auto entry) {
    const std::optional<Place> next = after(ranges_.find(entry->second));
    const bool can_grow = next && (*next)->second.state == State::unreserved;
    return entry->first + (can_grow ? (*next)->second.size : 0);
  };
  while (pool.page != 0 && std::next(best) != pool.free.end() &&
         reach(std::next(best)) < reach(best)) {
    ++best;
  }
  const std::uint64_t too_large = size < settings.max_split_size
                                      ? settings.max_split_size
                                      : size + settings.max_non_split_rounding;
  if (best->first >= too_large) return std::nullopt;
  return ranges_.find(best->second);
}

SegmentCache::Place SegmentCache::add_segment(Pool& pool, std::uint64_t size, State state) {
  const std::uint64_t address = round_up(next_address_ + 1, kSharedSegment);
  next_address_ = address + size;
  const auto place = ranges_.emplace(address, Range{size, state, &pool, size}).first;
  list(place, true);
  ++segments_;
  return place;
}

// Takes the first stretch of free and unreserved ranges that is long enough.
std::optional<SegmentCache::Place> SegmentCache::expand(Pool& pool, std::uint64_t size,
                                                        const Reserve& reserve) {
  for (const std::uint64_t unreserved : pool.unreserved) {
    auto first = ranges_.find(unreserved);
    if (const auto left = before(first); left && (*left)->second.state == State::free)
      first = *left;
    const std::uint64_t begin = first->first;
    std::vector<Block> missing;
    std::uint64_t total = 0;
    std::uint64_t reached = begin;
    for (std::optional<Place> place = first;
         reached < begin + size && place && (*place)->second.state != State::used;
         place = after(*place)) {
      const Range& range = (*place)->second;
      if (range.state == State::unreserved) {
        missing.push_back(
            {reached, std::min(range.size, round_up(begin + size - reached, pool.page))});
        total += missing.back().size;
      }
      reached += range.size;
    }
    if (reached < begin + size) continue;
    if (!reserve(total)) break;
    for (const Block pages : missing) {
      const auto place = ranges_.find(pages.address);
      if (pages.size != place->second.size) split(place, pages.size);
      set_state(place, State::free);
    }
    return ranges_.find(begin);
  }
  return std::nullopt;
}

std::optional<SegmentCache::Place> SegmentCache::after(Place place) {
  const auto next = std::next(place);
  if (next == ranges_.end() || next->first != place->first + place->second.size)
    return std::nullopt;
  return next;
}

std::optional<SegmentCache::Place> SegmentCache::before(Place place) {
  if (place == ranges_.begin() || after(std::prev(place)) != place) return std::nullopt;
  return std::prev(place);
}

SegmentCache::Place SegmentCache::split(Place place, std::uint64_t first_size) {
  list(place, false);
  Range rest = place->second;
  rest.size -= first_size;
  place->second.size = first_size;
  const auto second = ranges_.emplace_hint(std::next(place), place->first + first_size, rest);
  list(place, true);
  list(second, true);
  return second;
}

SegmentCache::Place SegmentCache::set_state(Place place, State state) {
  list(place, false);
  place->second.state = state;
  if (state == State::used) return place;
  if (const auto right = after(place); right && (*right)->second.state == state) {
    list(*right, false);
    place->second.size += (*right)->second.size;
    ranges_.erase(*right);
  }
  if (const auto left = before(place); left && (*left)->second.state == state) {
    list(*left, false);
    (*left)->second.size += place->second.size;
    ranges_.erase(std::exchange(place, *left));
  }
  list(place, true);
  return place;
}

void SegmentCache::list(Place place, bool is_listed) {
  const auto& [address, range] = *place;
  const auto update = [&](auto& set, auto entry) {
    is_listed ? void(set.insert(entry)) : void(set.erase(entry));
  };
  if (range.state == State::unreserved) update(range.pool->unreserved, address);
  if (range.state != State::free) return;
  update(range.pool->free, std::pair(range.size, address));
  const std::uint64_t idle = idle_part(place).size;
  idle_bytes_ = is_listed ? idle_bytes_ + idle : idle_bytes_ - idle;
}

SegmentCache::Block SegmentCache::idle_part(Place place) {
  const auto& [address, range] = *place;
  const std::uint64_t page = range.pool->page;
  if (range.pool->is_kept) return {};
  if (page == 0) return {address, range.size == range.segment_size ? range.size : 0};
  const std::uint64_t begin = round_up(address, page);
  return {begin, std::max((address + range.size) / page * page, begin) - begin};
}

}  // namespace manyrank::sim
