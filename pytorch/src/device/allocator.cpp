#include "device/allocator.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device/allocation.h"
#include "device/cuda_graph.h"
#include "device/dry/contents.h"
#include "device/install.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

constexpr std::uint8_t kTopPriority = 255;
// A kernel's temporary of up to this size is no reason to fail, however small the device.
constexpr std::size_t kLargestFreeTemporary = std::size_t{1} << 30U;

thread_local c10::DeviceIndex diverted_to = -1;
thread_local LimitCpuAllocations* diverted_limit = nullptr;
// Known apart from the context, because a forked child must still recognise its parent's memory.
std::atomic<const sim::Heap*> diverted_heap = nullptr;

template <typename Allocate>
auto or_out_of_memory(Allocate&& allocate) {
  try {
    return std::forward<Allocate>(allocate)();
  } catch (const sim::OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, std::string("CUDA out of memory. ") + error.what());
  }
}

void free_block(void* block) {
  dry::Block::forget(block);
  if (GraphPool::take_back(block) || ThreadRank::free(block)) return;
  if (sim::Context* const context = device_owner_if_any()) {
    context->free(static_cast<std::byte*>(block));
  }
}

c10::DataPtr allocate_on(c10::DeviceIndex device, std::size_t size) {
  void* const block = or_out_of_memory([&]() -> void* {
    sim::Context& context = device_context();
    if (size == 0) return nullptr;
    const sim::Allocation allocation = allocation_on(device, size);
    CudaGraph* const graph = CudaGraph::capturing(allocation.stream);
    return graph != nullptr ? graph->pool().allocate(allocation) : context.allocate(allocation);
  });
  return {block, block, &free_block, c10::Device(c10::kCUDA, device)};
}

// From one block's first bytes to another's.
void copy_bytes(c10::DeviceIndex device, const char* what, std::span<std::byte> to_block,
                std::span<const std::byte> from_block) {
  const std::size_t size = std::min(to_block.size(), from_block.size());
  void* const to = to_block.data();
  const void* const from = from_block.data();
  if (size == 0) return;
  const std::vector<sim::Access> accesses{{sim::address_of(from), size, false},
                                          {sim::address_of(to), size, true}};
  const auto copy = [=] {
    device_context().access(current_stream(device), what, accesses);
    if (dry::Block::pass_on(from_block, to_block)) std::memcpy(to, from, size);
  };
  const sim::Stream stream = current_stream(device);
  CudaGraph::capturing(stream) != nullptr ? capture_work(stream, what, accesses, copy) : copy();
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t size) override { return allocate_on(resolve_device(-1), size); }
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    copy_bytes(resolve_device(-1), "copy", {static_cast<std::byte*>(to), size},
               {static_cast<const std::byte*>(from), size});
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    device_owner().with_memory([](sim::DeviceMemory& memory) {
      memory.empty_cache();
      memory.heap().trim();
    });
  }
  void recordStream(const c10::DataPtr& block, c10::Stream stream) override {
    record_stream(block.get(), to_sim(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto ours = device_owner().with_memory(
        [&](sim::DeviceMemory& memory) { return memory.stats(resolve_device(device)); });
    const auto copy = [](auto& to, const sim::Gauge& from) {
      to[0].current = from.current;
      to[0].peak = from.peak;
      to[0].allocated = from.added;
      to[0].freed = from.removed;
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    copy(stats.allocation, ours.blocks);
    copy(stats.active, ours.blocks);
    copy(stats.segment, ours.segments);
    copy(stats.allocated_bytes, ours.bytes);
    copy(stats.active_bytes, ours.active_bytes);
    copy(stats.reserved_bytes, ours.reserved_bytes);
    copy(stats.requested_bytes, ours.requested_bytes);
    stats.num_alloc_retries = ours.retries;
    stats.num_ooms = ours.failures;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    device_owner().with_memory(
        [&](sim::DeviceMemory& memory) { memory.stats(resolve_device(device)).reset_totals(); });
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    device_owner().with_memory(
        [&](sim::DeviceMemory& memory) { memory.stats(resolve_device(device)).reset_peaks(); });
  }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const std::size_t available = device_owner().with_memory(
        [&](sim::DeviceMemory& memory) { return memory.available(resolve_device(device)); });
    return {available, device_owner().topology().device_memory};
  }
};

// PyTorch's own CPU allocator, except under DivertCpuAllocations.
class DivertingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    if (diverted_to < 0 || size == 0) return ordinary()->allocate(size);
    if (diverted_limit != nullptr) diverted_limit->check(size);
    sim::Context& context = device_owner();
    if (size > context.topology().device_memory && size <= kLargestFreeTemporary) {
      return ordinary()->allocate(size);
    }
    void* const block = or_out_of_memory([&] {
      return context.with_memory([&](sim::DeviceMemory& memory) {
        if (!is_thread_rank()) diverted_heap.store(&memory.heap(), std::memory_order_relaxed);
        return memory.reserve(diverted_to, size);
      });
    });
    return {block, block, &free_block, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) {
      if (ThreadRank::free(block)) return;
      const sim::Heap* const heap = diverted_heap;
      if (heap != nullptr && heap->contains(block)) return free_block(block);
      ordinary()->raw_deallocate(block);
    };
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  static c10::Allocator* ordinary() { return c10::GetDefaultCPUAllocator(); }
};

// Ordinary memory that remembers being pinned.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const instance = new PinnedAllocator;
    return *instance;
  }

  c10::DataPtr allocate(std::size_t size) override {
    size = std::max<std::size_t>(size, 1);
    void* const block = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    const std::lock_guard lock(mutex_);
    sizes_[sim::address_of(block)] = std::make_shared<std::size_t>(size);
    has_allocated_ = true;
    return {block, block, &release, c10::kCPU};
  }
  std::weak_ptr<const void> block_of(const void* pointer) {
    if (!has_allocated_) return {};
    const sim::Address address = sim::address_of(pointer);
    const std::lock_guard lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return {};
    const auto& [begin, size] = *std::prev(after);
    return address < begin + *size ? size : nullptr;
  }
  bool owns(const void* pointer) { return !block_of(pointer).expired(); }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool record_event(void* block, void* /*context*/, c10::Stream /*stream*/) override {
    return owns(block);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* block) {
    // In a forked child, the lock may belong to a thread that was left behind.
    if (!is_in_bad_fork()) {
      const std::lock_guard lock(get().mutex_);
      get().sizes_.erase(sim::address_of(block));
    }
    c10::GetDefaultCPUAllocator()->raw_deallocate(block);
  }

  std::mutex mutex_;
  std::map<sim::Address, std::shared_ptr<std::size_t>> sizes_;
  std::atomic<bool> has_allocated_ = false;
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const instance = new DeviceAllocator;
  return instance;
}

c10::Allocator* pinned_allocator() { return &PinnedAllocator::get(); }
bool is_pinned(const void* pointer) {
  return !is_in_bad_fork() && PinnedAllocator::get().owns(pointer);
}

std::weak_ptr<const void> pinned_block(const void* pointer) {
  return PinnedAllocator::get().block_of(pointer);
}

bool is_in_device_kernel() { return diverted_to >= 0; }

DivertCpuAllocations::DivertCpuAllocations(c10::DeviceIndex device)
    : previous_(std::exchange(diverted_to, device)) {}

DivertCpuAllocations::~DivertCpuAllocations() { diverted_to = previous_; }

LimitCpuAllocations::LimitCpuAllocations(std::size_t bytes)
    : bytes_(bytes), outer_(std::exchange(diverted_limit, this)) {}

LimitCpuAllocations::~LimitCpuAllocations() { diverted_limit = outer_; }

void LimitCpuAllocations::check(std::size_t size) {
  if (size <= bytes_) return;
  was_exceeded_ = true;
  throw std::bad_alloc();
}

c10::DataPtr adopt(const c10::Storage& host, c10::DeviceIndex device, sim::SiteId site) {
  auto* const bytes = static_cast<std::byte*>(host.mutable_data());
  const bool in_place = or_out_of_memory(
      [&] { return device_owner().adopt(allocation_on(device, host.nbytes(), site), bytes); });
  if (in_place) {
    return {bytes, new c10::Storage(host),
            [](void* owner) { delete static_cast<c10::Storage*>(owner); },
            c10::Device(c10::kCUDA, device)};
  }
  c10::DataPtr copy = allocate_on(device, host.nbytes());
  if (host.nbytes() != 0) std::memcpy(copy.get(), bytes, host.nbytes());
  return copy;
}

void resize_storage(const c10::Storage& storage, std::size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceIndex device = storage.device().index();
  c10::DataPtr fresh = allocate_on(device, size);
  copy_bytes(device, "resize_", {static_cast<std::byte*>(fresh.get()), size},
             {static_cast<const std::byte*>(storage.data()), storage.nbytes()});
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

void install_allocators() {
  c10::SetAllocator(c10::kCUDA, device_allocator(), kTopPriority);
  c10::SetCPUAllocator(new DivertingAllocator, kTopPriority);
  at::setHostAllocator(c10::kCUDA, &PinnedAllocator::get(), kTopPriority);
}

}  // namespace manyrank::pytorch
