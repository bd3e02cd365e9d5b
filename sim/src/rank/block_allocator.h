#pragma once

#include <optional>
#include <set>

#include "rank/rank_services.h"

namespace manyrank::sim {

// Gives out a context's device memory and takes it back, with the checks and faults that concern
// that. `home` is the stream whose pool a block belongs to.
class BlockAllocator {
 public:
  BlockAllocator(RankServices& rank, int node, bool poisons)
      : rank_(rank), node_(node), poisons_(poisons) {}

  // May return with the lock released. Throws OutOfMemory.
  std::byte* allocate(Lock& lock, int device, std::size_t size, std::optional<Stream> home);
  // Takes over a block that DeviceMemory::reserve has made. False if it is none.
  bool adopt(Lock& lock, Stream home, std::byte* block, std::size_t size);
  void free(Lock& lock, std::byte* block);

 private:
  void count(Lock& lock, int device, std::size_t size);
  void charge(Lock& lock, std::byte* block, std::size_t size, int device,
              std::optional<Stream> home);

  RankServices& rank_;
  int node_;
  bool poisons_;
  std::set<int> devices_used_;
};

}  // namespace manyrank::sim
