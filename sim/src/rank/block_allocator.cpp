#include "rank/block_allocator.h"

#include <fmt/format.h>

namespace manyrank::sim {

std::byte* BlockAllocator::allocate(Lock& lock, const Allocation& allocation, Source source) {
  const int device = allocation.stream.device;
  const std::size_t size = allocation.size;
  if (size == 0) return nullptr;
  count(lock, device, size);
  std::byte* const block = rank_.memory.reserve(device, size);
  try {
    charge(lock, allocation, source, block);
  } catch (...) {
    if (!lock) lock.lock();
    rank_.memory.release(rank_.memory.retire(block));
    throw;
  }
  lock.unlock();
  if (poisons_) rank_.backend->poison({block, size});
  return block;
}

bool BlockAllocator::adopt(Lock& lock, const Allocation& allocation, Source source,
                           std::byte* block) {
  if (!rank_.memory.is_uncharged(block)) return false;
  count(lock, allocation.stream.device, allocation.size);
  charge(lock, allocation, source, block);
  return true;
}

void BlockAllocator::record_stream(const void* block, Stream stream) {
  rank_.races.protect(address_of(block), stream);
  const Charge charge = rank_.memory.charge_of(block);
  if (charge.address != 0 && charge.stream != stream) recorded_streams_[block].insert(stream);
}

void BlockAllocator::discharge(std::byte* block) {
  Event busy_until;
  if (const auto recorded = recorded_streams_.extract(block)) {
    for (const Stream stream : recorded.mapped()) {
      busy_until.include(stream, {}, rank_.streams.tail(stream).last_of(stream).step);
    }
  }
  rank_.memory.discharge(block, std::move(busy_until), rank_.client.runtime().is_in_backward());
}

void BlockAllocator::free(Lock& lock, std::byte* block) {
  if (block == nullptr) return;
  discharge(block);
  const std::span<std::byte> bytes = rank_.memory.retire(block);
  const std::optional<Stream> home_in_use = rank_.races.note_free(address_of(block));
  rank_.pending.release_when_unused(bytes);
  if (home_in_use) rank_.races.note_free_site(lock, *home_in_use);
}

void BlockAllocator::send_peaks() {
  for (MemoryUse& use : rank_.memory.uses()) rank_.client.post(NoteMemory{std::move(use)});
}

void BlockAllocator::count(Lock& lock, int device, std::size_t size) {
  if (rank_.faults.count_allocation(lock)) return;
  rank_.memory.note_failure(device);
  throw OutOfMemory(fmt::format("Tried to allocate {} on GPU {}, and was refused on demand.",
                                format_size(size), device));
}

void BlockAllocator::charge(Lock& lock, const Allocation& allocation, Source source,
                            std::byte* block) {
  const int device = allocation.stream.device;
  source == Source::cache ? rank_.memory.charge(block, allocation, rank_.streams.host())
                          : rank_.memory.charge(block, device);
  if (devices_used_.insert(device).second) {
    const SiteId site = rank_.client.current_site(lock);
    rank_.client.post(UseDevice{node_, rank_.memory.physical(device), site});
  }
  const bool has_home = source != Source::device && allocation.graph_pool == 0;
  rank_.races.note_allocation(lock, address_of(block), allocation.size,
                              has_home ? std::optional(allocation.stream) : std::nullopt);
}

}  // namespace manyrank::sim
