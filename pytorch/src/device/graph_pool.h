#pragma once

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "manyrank/sim/context.h"

namespace manyrank::pytorch {

// The private memory of one or several CUDA graphs. A graph records addresses, so a block that is
// allocated in a capture stays with the pool once it is freed, and only captures get it again.
// Blocks that tensors still have when the pool ends become ordinary ones. Thread-safe.
class GraphPool {
 public:
  GraphPool();
  GraphPool(const GraphPool&) = delete;
  GraphPool& operator=(const GraphPool&) = delete;
  ~GraphPool();

  void begin_capture();
  // Throws sim::OutOfMemory.
  void* allocate(sim::Allocation allocation);

  // Frees a block of any pool. False if it is in none.
  static bool take_back(void* block);
  // As record_stream: once freed, the block is not given out again in the same capture.
  static void protect(const void* block, sim::Stream stream);

 private:
  struct Block {
    GraphPool* pool = nullptr;
    sim::Context* owner = nullptr;
    sim::Stream home;
    std::size_t size = 0;
    bool is_protected = false;
  };
  struct AllBlocks;

  static AllBlocks& all();

  std::uint64_t id_;  // in the model of the cache
  // The lock of all() guards these.
  std::multimap<std::pair<sim::Stream, std::size_t>, void*> reusable_;  // by home and size
  std::vector<void*> protected_;                                        // idle, but not reusable
};

}  // namespace manyrank::pytorch
