#pragma once

#include <map>
#include <set>

#include "rank/rank_services.h"

namespace manyrank::sim {

// Gives out a context's device memory and takes it back, with the checks and faults that concern
// that.
class BlockAllocator {
 public:
  // Where a block comes from: as by cudaMalloc, by cudaMallocAsync, or by PyTorch's allocator.
  enum class Source : std::uint8_t { device, stream, cache };

  BlockAllocator(RankServices& rank, int node, bool poisons)
      : rank_(rank), node_(node), poisons_(poisons) {}

  // May return with the lock released. Throws OutOfMemory.
  std::byte* allocate(Lock& lock, const Allocation& allocation, Source source);
  // Takes over a block that DeviceMemory::reserve has made. False if it is none.
  bool adopt(Lock& lock, const Allocation& allocation, Source source, std::byte* block);
  void record_stream(const void* block, Stream stream);
  // Stops counting the block.
  void discharge(std::byte* block);
  void free(Lock& lock, std::byte* block);
  void send_peaks();

 private:
  void count(Lock& lock, int device, std::size_t size);
  void charge(Lock& lock, const Allocation& allocation, Source source, std::byte* block);

  RankServices& rank_;
  int node_;
  bool poisons_;
  std::set<int> devices_used_;
  std::map<const void*, std::set<Stream>> recorded_streams_;
};

}  // namespace manyrank::sim
