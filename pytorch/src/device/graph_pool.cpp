#include "device/graph_pool.h"

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "device/allocator.h"
#include "device/runtime.h"

namespace manyrank::pytorch {

struct GraphPool::AllBlocks {
  std::mutex mutex;
  std::unordered_map<const void*, Block> blocks;
  std::atomic<bool> has_any = false;

  // In a forked child, the lock may belong to a thread that was left behind.
  [[nodiscard]] bool is_worth_asking() const { return has_any && !is_in_bad_fork(); }
};

GraphPool::AllBlocks& GraphPool::all() {
  static auto* const instance = new AllBlocks;
  return *instance;
}

GraphPool::~GraphPool() {
  if (!all().is_worth_asking()) return;
  {
    const std::lock_guard lock(all().mutex);
    std::erase_if(all().blocks, [&](const auto& entry) { return entry.second.pool == this; });
    all().has_any = !all().blocks.empty();
  }
  for (const auto& [key, block] : reusable_) device_allocator()->raw_deallocate(block);
  for (void* const block : protected_) device_allocator()->raw_deallocate(block);
}

void GraphPool::begin_capture() {
  const std::lock_guard lock(all().mutex);
  for (void* const block : std::exchange(protected_, {})) {
    const Block& entry = all().blocks.at(block);
    reusable_.emplace(std::pair(entry.home, entry.size), block);
  }
}

// Blocks are not split, so one that is more than twice as large is left for a larger request.
void* GraphPool::allocate(sim::Stream stream, std::size_t size) {
  if (size == 0) return nullptr;
  size = sim::Heap::rounded(size);
  {
    const std::lock_guard lock(all().mutex);
    const auto best = reusable_.lower_bound({stream, size});
    if (best != reusable_.end() && best->first.first == stream && best->first.second <= 2 * size) {
      void* const block = reusable_.extract(best).mapped();
      Block& entry = all().blocks.at(block);
      entry.is_idle = entry.is_protected = false;
      return block;
    }
  }
  sim::Context& context = device_context();
  void* const block = context.allocate(stream.device, size);
  const std::lock_guard lock(all().mutex);
  all().blocks[block] = {this, &context, stream, size};
  all().has_any = true;
  return block;
}

bool GraphPool::take_back(void* block) {
  if (!all().is_worth_asking()) return false;
  const std::lock_guard lock(all().mutex);
  const auto found = all().blocks.find(block);
  if (found == all().blocks.end()) return false;
  Block& entry = found->second;
  entry.is_idle = true;
  if (entry.is_protected) {
    entry.pool->protected_.push_back(block);
  } else {
    entry.pool->reusable_.emplace(std::pair(entry.home, entry.size), block);
  }
  return true;
}

void GraphPool::protect(const void* block, sim::Stream stream) {
  if (!all().is_worth_asking()) return;
  const std::lock_guard lock(all().mutex);
  const auto found = all().blocks.find(block);
  if (found != all().blocks.end()) found->second.is_protected |= stream != found->second.home;
}

std::size_t GraphPool::idle_bytes(int device) {
  if (!all().is_worth_asking()) return 0;
  const sim::Context* const owner = device_owner_if_any();
  const std::lock_guard lock(all().mutex);
  std::size_t bytes = 0;
  for (const auto& [address, block] : all().blocks) {
    if (block.is_idle && block.owner == owner && block.home.device == device) bytes += block.size;
  }
  return bytes;
}

}  // namespace manyrank::pytorch
