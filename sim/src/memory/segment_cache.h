#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "manyrank/sim/allocation.h"

namespace manyrank::sim {

// A model of how PyTorch's CUDA caching allocator lays blocks out on one device. It has addresses
// of its own, and no bytes.
//
// A segment is memory that the allocator has reserved from the device. It is cut into blocks, and
// belongs to one pool: that of a stream's small or large blocks. A freed block merges with its free
// neighbours and stays in the pool. An expandable segment is a long range of addresses, of which
// only some pages are reserved.
class SegmentCache {
 public:
  struct Block {
    std::uint64_t address = 0;
    std::uint64_t size = 0;  // it may be more than was asked for
  };
  // Reserves so many more bytes of the device, or returns false.
  using Reserve = std::function<bool(std::uint64_t bytes)>;

  // With `is_tight`, a new segment is no larger than the block. Nothing if `reserve` refuses.
  std::optional<Block> allocate(const Allocation& request, const Reserve& reserve, bool is_tight);
  void free(std::uint64_t address);
  // Gives up all segments and pages that hold no block, and returns their bytes.
  std::uint64_t release_idle();
  // A graph's pool keeps its segments until this call.
  void end_graph_pool(std::uint64_t graph_pool);

  // What release_idle() would return.
  [[nodiscard]] std::uint64_t idle_bytes() const { return idle_bytes_; }
  [[nodiscard]] std::size_t segments() const { return segments_; }

 private:
  struct PoolKey {
    Stream stream;
    std::uint64_t graph_pool = 0;
    bool is_small = false;
    bool is_expandable = false;

    auto operator<=>(const PoolKey&) const = default;
  };
  struct Pool {
    std::uint64_t page = 0;                                  // 0 unless its segment is expandable
    bool is_kept = false;                                    // for a graph
    std::set<std::pair<std::uint64_t, std::uint64_t>> free;  // sizes and addresses
    std::set<std::uint64_t> unreserved;
  };
  enum class State : std::uint8_t { used, free, unreserved };
  struct Range {
    std::uint64_t size = 0;
    State state{};
    Pool* pool = nullptr;
    std::uint64_t segment_size = 0;
  };
  using Place = std::map<std::uint64_t, Range>::iterator;

  Pool& pool_for(const Allocation& request, std::uint64_t size);
  std::optional<Place> best_fit(const Pool& pool, std::uint64_t size,
                                const AllocatorSettings& settings);
  Place add_segment(Pool& pool, std::uint64_t size, State state);
  std::optional<Place> expand(Pool& pool, std::uint64_t size, const Reserve& reserve);

  // The neighbours in the same segment.
  std::optional<Place> after(Place place);
  std::optional<Place> before(Place place);
  // Cuts the range in two, and returns the second part.
  Place split(Place place, std::uint64_t first_size);
  // Returns the range once it has merged with neighbours of that state.
  Place set_state(Place place, State state);
  // Enters a range in its pool's lists, or takes it out.
  void list(Place place, bool is_listed);
  // The part of a free range that could be given up.
  static Block idle_part(Place place);

  std::map<PoolKey, Pool> pools_;
  std::map<std::uint64_t, Range> ranges_;  // a gap separates two segments
  std::uint64_t next_address_ = 0;
  std::uint64_t idle_bytes_ = 0;
  std::size_t segments_ = 0;
};

}  // namespace manyrank::sim
