#include "rank/block_allocator.h"

#include <fmt/format.h>

namespace manyrank::sim {

std::byte* BlockAllocator::allocate(Lock& lock, int device, std::size_t size,
                                    std::optional<Stream> home) {
  if (size == 0) return nullptr;
  count(lock, device, size);
  std::byte* const block = rank_.memory.reserve(device, size);
  try {
    charge(lock, block, size, device, home);
  } catch (...) {
    if (!lock) lock.lock();
    rank_.memory.release(rank_.memory.retire(block));
    throw;
  }
  lock.unlock();
  if (poisons_) rank_.backend->poison({block, size});
  return block;
}

bool BlockAllocator::adopt(Lock& lock, Stream home, std::byte* block, std::size_t size) {
  if (!rank_.memory.is_uncharged(block)) return false;
  count(lock, home.device, size);
  charge(lock, block, size, home.device, home);
  return true;
}

void BlockAllocator::free(Lock& lock, std::byte* block) {
  if (block == nullptr) return;
  const std::span<std::byte> bytes = rank_.memory.retire(block);
  const std::optional<Stream> home_in_use = rank_.races.note_free(address_of(block));
  rank_.pending.release_when_unused(bytes);
  if (home_in_use) rank_.races.note_free_site(lock, *home_in_use);
}

void BlockAllocator::count(Lock& lock, int device, std::size_t size) {
  if (rank_.faults.count_allocation(lock)) return;
  ++rank_.memory.stats(device).failures;
  throw OutOfMemory(fmt::format("Tried to allocate {} on GPU {}, and was refused on demand.",
                                format_size(size), device));
}

void BlockAllocator::charge(Lock& lock, std::byte* block, std::size_t size, int device,
                            std::optional<Stream> home) {
  rank_.memory.charge(block, device);
  if (devices_used_.insert(device).second) {
    const SiteId site = rank_.client.current_site(lock);
    rank_.client.post(UseDevice{node_, rank_.memory.physical(device), site});
  }
  rank_.races.note_allocation(lock, address_of(block), size, home);
}

}  // namespace manyrank::sim
