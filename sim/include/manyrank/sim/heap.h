#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "manyrank/sim/os.h"

namespace manyrank::sim {

// The address range that a process sets aside for device memory.
inline constexpr std::size_t kHeapReservation = std::size_t{1} << 40U;

// A best-fit allocator over one mapping. Like a GPU's caching allocator, it keeps the pages of
// freed blocks, since faulting them in again would cost more than most ops on them. Thread-safe.
class Heap {
 public:
  // PyTorch's CUDA allocator rounds and aligns to this too.
  static constexpr std::size_t kGranule = 512;
  static std::size_t rounded(std::size_t size) {
    return (size + kGranule - 1) / kGranule * kGranule;
  }

  // Of freed blocks from kLargeBlock on, it keeps only the pages of the latest, up to this total.
  static constexpr std::size_t kLargeBlock = std::size_t{64} << 20U;
  static constexpr std::size_t kMostKeptBytes = std::size_t{512} << 20U;

  // A dry run writes few blocks, at ever new places, so pages that it kept would only pile up.
  static constexpr std::size_t kLargeBlockIfSparse = std::size_t{64} << 10U;

  // Leaves the first `reserved` bytes of the mapping to the caller.
  Heap(os::Mapping mapping, std::size_t reserved, bool is_sparse = false);

  // `size` is a positive multiple of the granule. Null if there is no room.
  std::byte* allocate(std::size_t size);
  void free(std::byte* block, std::size_t size);
  // Gives all free pages back to the system.
  void trim();

  [[nodiscard]] std::byte* base() const { return mapping_.data(); }
  [[nodiscard]] bool contains(const void* pointer, std::size_t size = 1) const;

 private:
  struct Range {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  void keep_pages(Range freed);
  void add_gap(std::size_t offset, std::size_t size);
  void remove_gap(std::size_t offset, std::size_t size);

  os::Mapping mapping_;
  bool is_sparse_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> gaps_;                     // offset to size
  std::set<std::pair<std::size_t, std::size_t>> gaps_by_size_;  // size, offset
  std::vector<Range> kept_;  // what is still free of large freed blocks, oldest first
};

}  // namespace manyrank::sim
