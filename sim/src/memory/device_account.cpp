#include "memory/device_account.h"

#include <algorithm>

namespace manyrank::sim {
namespace {

// No real GPU is so small, and whole segments would be much of such a device. Below the first size
// nothing is cached, or a process's limit holds only for its blocks. Below the second, a block
// whose segment does not fit gets a tighter one.
constexpr std::uint64_t kLeastCachingDevice = std::uint64_t{32} << 20U;
constexpr std::uint64_t kLeastRealDevice = std::uint64_t{1} << 30U;

// A CPU is at most about this many launches ahead of its GPU.
constexpr std::uint64_t kLaunchesAhead = 1024;

}  // namespace

std::optional<Charge> DeviceAccount::charge(const Allocation& request, bool is_cached,
                                            const Event& host) {
  ++allocations_;
  take_back_finished(host);
  const std::uint64_t allocated = stats_.bytes.current + Heap::rounded(request.size);
  if (limit_ < kLeastCachingDevice && allocated > limit_) return std::nullopt;
  Charge charge{.requested = static_cast<std::int64_t>(request.size), .stream = request.stream};
  if (is_cached && capacity_ >= kLeastCachingDevice) {
    const std::optional<SegmentCache::Block> block = take_from_cache(request);
    stats_.segments.change(static_cast<std::int64_t>(cache_.segments()) - stats_.segments.current);
    if (!block) return std::nullopt;
    charge.address = block->address;
    charge.bytes = static_cast<std::int64_t>(block->size);
  } else {
    charge.bytes = static_cast<std::int64_t>(Heap::rounded(request.size));
    if (!reserve(charge.bytes)) return std::nullopt;
  }
  charge.number = holdings_.add(request, charge.bytes);
  stats_.blocks.change(1);
  stats_.bytes.change(charge.bytes);
  stats_.active_bytes.change(charge.bytes);
  stats_.requested_bytes.change(charge.requested);
  note_peaks();
  return charge;
}

void DeviceAccount::discharge(const Charge& charge, Event busy_until, bool is_in_backward) {
  holdings_.remove(charge.number, is_in_backward);
  stats_.blocks.change(-1);
  stats_.bytes.change(-charge.bytes);
  stats_.requested_bytes.change(-charge.requested);
  if (charge.address == 0 || busy_until.entries().empty()) return take_back(charge);
  busy_.push_back({charge, std::move(busy_until), allocations_});
}

// As in PyTorch, this first waits for the blocks that other streams use.
void DeviceAccount::empty_cache() {
  for (const Busy& busy : std::exchange(busy_, {})) take_back(busy.charge);
  give_back(static_cast<std::int64_t>(cache_.release_idle()));
  stats_.segments.change(static_cast<std::int64_t>(cache_.segments()) - stats_.segments.current);
}

void DeviceAccount::note_failure() {
  ++stats_.failures;
  use_.has_failed = true;
  use_.reserved_at_failure = stats_.reserved_bytes.current;
  holdings_.mark(Holdings::Moment::failure);
}

bool DeviceAccount::take_new_peak() { return std::exchange(has_new_peak_, false); }

MemoryUse DeviceAccount::use() const {
  MemoryUse use = use_;
  use.capacity = static_cast<std::int64_t>(std::min(capacity_, limit_));
  use.at_peak = holdings_.at(Holdings::Moment::peak);
  if (use.has_failed) use.at_failure = holdings_.at(Holdings::Moment::failure);
  return use;
}

std::optional<SegmentCache::Block> DeviceAccount::take_from_cache(const Allocation& request) {
  const SegmentCache::Reserve from_device = [this](std::uint64_t bytes) { return reserve(bytes); };
  if (const auto block = cache_.allocate(request, from_device, /*is_tight=*/false)) return block;
  ++stats_.retries;
  empty_cache();
  if (const auto block = cache_.allocate(request, from_device, /*is_tight=*/false)) return block;
  if (std::min(capacity_, limit_) >= kLeastRealDevice) return std::nullopt;
  return cache_.allocate(request, from_device, /*is_tight=*/true);
}

void DeviceAccount::take_back(const Charge& charge) {
  stats_.active_bytes.change(-charge.bytes);
  charge.address != 0 ? cache_.free(charge.address) : give_back(charge.bytes);
}

// When a stream finishes is a matter of timing. This takes the latest moment that it could.
void DeviceAccount::take_back_finished(const Event& host) {
  const auto has_happened = [&](const Event::Entry& entry) {
    return host.last_of(entry.stream).step >= entry.step;
  };
  std::erase_if(busy_, [&](const Busy& busy) {
    const bool is_finished = allocations_ - busy.freed_after > kLaunchesAhead ||
                             std::ranges::all_of(busy.until.entries(), has_happened);
    if (is_finished) take_back(busy.charge);
    return is_finished;
  });
}

bool DeviceAccount::reserve(std::uint64_t bytes) {
  if (limit_ >= kLeastCachingDevice && stats_.reserved_bytes.current + bytes > limit_) return false;
  const auto added = static_cast<std::int64_t>(bytes);
  // Another process may be reserving on the same device.
  std::int64_t before = of_device_;
  do {
    if (before + bytes > capacity_) return false;
  } while (!of_device_.compare_exchange_weak(before, before + added));
  if (own_ != nullptr) *own_ += added;
  stats_.reserved_bytes.change(added);
  return true;
}

void DeviceAccount::give_back(std::int64_t bytes) {
  of_device_ -= bytes;
  if (own_ != nullptr) *own_ -= bytes;
  stats_.reserved_bytes.change(-bytes);
}

void DeviceAccount::note_peaks() {
  const std::int64_t allocated = stats_.bytes.current;
  const std::int64_t reserved = stats_.reserved_bytes.current;
  const std::int64_t busy = stats_.active_bytes.current - allocated;
  use_.peak_reserved = std::max(use_.peak_reserved, reserved);
  use_.peak_needed =
      std::max(use_.peak_needed, reserved - busy - static_cast<std::int64_t>(cache_.idle_bytes()));
  const bool is_tie = allocated == peak_allocated_;
  if (allocated < peak_allocated_ || (is_tie && (has_new_peak_ || has_taken_tie_))) return;
  has_taken_tie_ = is_tie;
  peak_allocated_ = allocated;
  has_new_peak_ = true;
  holdings_.mark(Holdings::Moment::peak);
}

}  // namespace manyrank::sim
