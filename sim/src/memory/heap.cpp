#include "manyrank/sim/heap.h"

#include <algorithm>
#include <cstdint>

namespace manyrank::sim {

Heap::Heap(os::Mapping mapping, std::size_t reserved, bool is_sparse)
    : mapping_(std::move(mapping)), is_sparse_(is_sparse) {
  add_gap(reserved, mapping_.size() - reserved);
}

std::byte* Heap::allocate(std::size_t size) {
  const std::lock_guard lock(mutex_);
  const auto fit = gaps_by_size_.lower_bound({size, 0});
  if (fit == gaps_by_size_.end()) return nullptr;
  const auto [gap_size, offset] = *fit;
  remove_gap(offset, gap_size);
  if (gap_size > size) add_gap(offset + size, gap_size - size);
  // The block begins where its gap does, so it can take only the front of a kept range.
  for (Range& range : kept_) {
    if (range.begin >= offset) range.begin = std::max(range.begin, offset + size);
  }
  std::erase_if(kept_, [](const Range& range) { return range.begin >= range.end; });
  return base() + offset;
}

void Heap::free(std::byte* block, std::size_t size) {
  auto offset = static_cast<std::size_t>(block - base());
  const std::lock_guard lock(mutex_);
  if (is_sparse_ && size >= kLargeBlockIfSparse) {
    mapping_.discard(offset, size);
  } else if (size >= kLargeBlock) {
    keep_pages({offset, offset + size});
  }
  if (const auto next = gaps_.find(offset + size); next != gaps_.end()) {
    size += next->second;
    remove_gap(next->first, next->second);
  }
  if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
    const auto [previous, previous_size] = *std::prev(after);
    if (previous + previous_size == offset) {
      remove_gap(previous, previous_size);
      offset = previous;
      size += previous_size;
    }
  }
  add_gap(offset, size);
}

void Heap::keep_pages(Range freed) {
  const auto size_of = [](Range range) { return range.end - range.begin; };
  if (size_of(freed) > kMostKeptBytes) return mapping_.discard(freed.begin, size_of(freed));
  kept_.push_back(freed);
  std::size_t total = 0;
  for (const Range range : kept_) total += size_of(range);
  for (; total > kMostKeptBytes; kept_.erase(kept_.begin())) {
    mapping_.discard(kept_.front().begin, size_of(kept_.front()));
    total -= size_of(kept_.front());
  }
}

void Heap::trim() {
  const std::lock_guard lock(mutex_);
  kept_.clear();
  for (const auto& [offset, size] : gaps_) mapping_.discard(offset, size);
}

bool Heap::contains(const void* pointer, std::size_t size) const {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(base());
  return offset < mapping_.size() && size <= mapping_.size() - offset;
}

void Heap::add_gap(std::size_t offset, std::size_t size) {
  gaps_.emplace(offset, size);
  gaps_by_size_.emplace(size, offset);
}

void Heap::remove_gap(std::size_t offset, std::size_t size) {
  gaps_.erase(offset);
  gaps_by_size_.erase({size, offset});
}

}  // namespace manyrank::sim
