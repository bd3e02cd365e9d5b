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
  std::atomic<std::uint64_t> pools = 0;

  // In a forked child, the lock may belong to a thread that was left behind.
  [[nodiscard]] bool is_worth_asking() const { return has_any && !is_in_bad_fork(); }
};

GraphPool::AllBlocks& GraphPool::all() {
  static auto* const instance = new AllBlocks;
  return *instance;
}

GraphPool::GraphPool() : id_(++all().pools) {}

GraphPool::~GraphPool() {
  if (!all().is_worth_asking()) return;
  if (sim::Context* const context = device_owner_if_any()) {
    context->with_memory([&](sim::DeviceMemory& memory) { memory.end_graph_pool(id_); });
  }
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

// These bytes are never split, so a block of more than twice the size is left for a larger request.
// The room that the pool takes of the device is a matter for the model of the cache.
void* GraphPool::allocate(sim::Allocation allocation) {
  const sim::Stream stream = allocation.stream;
  const std::size_t size = allocation.size = sim::Heap::rounded(allocation.size);
  allocation.graph_pool = id_;
  sim::Context& context = device_context();
  {
    const std::lock_guard lock(all().mutex);
    const auto best = reusable_.lower_bound({stream, size});
    if (best != reusable_.end() && best->first.first == stream && best->first.second <= 2 * size) {
      context.reuse(allocation, static_cast<std::byte*>(best->second));
      void* const block = reusable_.extract(best).mapped();
      all().blocks.at(block).is_protected = false;
      return block;
    }
  }
  void* const block = context.allocate(allocation);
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
  const Block& entry = found->second;
  entry.owner->set_aside(static_cast<std::byte*>(block));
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

}  // namespace manyrank::pytorch
