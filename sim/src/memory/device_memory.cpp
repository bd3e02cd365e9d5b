#include "manyrank/sim/device_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "manyrank/sim/ids.h"
#include "memory/device_account.h"

namespace manyrank::sim {

void Gauge::change(std::int64_t by) {
  current += by;
  peak = std::max(peak, current);
  (by > 0 ? added : removed) += std::abs(by);
}

void MemoryStats::reset_peaks() {
  for (Gauge* gauge :
       {&blocks, &bytes, &requested_bytes, &active_bytes, &reserved_bytes, &segments})
    gauge->peak = gauge->current;
}

void MemoryStats::reset_totals() {
  for (Gauge* gauge :
       {&blocks, &bytes, &requested_bytes, &active_bytes, &reserved_bytes, &segments})
    gauge->added = gauge->removed = 0;
  failures = retries = 0;
}

DeviceMemory::DeviceMemory(std::shared_ptr<Heap> heap, const Topology& topology, Ledger node,
                           Ledger own)
    : heap_(std::move(heap)),
      capacity_(topology.device_memory),
      node_(node),
      own_(own),
      devices_(topology.devices_per_node) {}

DeviceMemory::DeviceMemory(DeviceMemory&&) noexcept = default;
// The blocks stay in the heap, because transfers that the context left behind may use them.
DeviceMemory::~DeviceMemory() = default;

void DeviceMemory::show_only(std::vector<int> devices) {
  shown_ = std::move(devices);
  accounts_.clear();
}

DeviceAccount& DeviceMemory::account(int device) {
  if (const auto known = accounts_.find(device); known != accounts_.end()) return *known->second;
  if (device < 0 || device >= devices_) {
    throw std::invalid_argument(
        fmt::format("invalid device {}: this node has {}", device, devices_));
  }
  const int index = physical(device);
  return *(accounts_[device] = std::make_unique<DeviceAccount>(
               capacity_, node_[index], own_.empty() ? nullptr : &own_[index]));
}

std::byte* DeviceMemory::reserve(int device, std::size_t size) {
  account(device);
  if (size > capacity_) refuse(device, size);
  std::byte* const block = card_ ? card_->allocate(size) : heap_->allocate(Heap::rounded(size));
  if (block == nullptr && card_) {
    throw OutOfMemory(fmt::format("Tried to allocate {}, but the GPU that all ranks share is full.",
                                  format_size(size)));
  }
  if (block == nullptr) refuse(device, size);
  blocks_[block] = {size, -1, ++last_serial_};
  return block;
}

void DeviceMemory::charge(std::byte* block, int device) {
  charge(block, {.stream = {device}, .size = blocks_.at(block).requested}, /*is_cached=*/false, {});
}

void DeviceMemory::charge(std::byte* block, const Allocation& allocation, const Event& host) {
  charge(block, allocation, /*is_cached=*/true, host);
}

void DeviceMemory::charge(std::byte* block, const Allocation& allocation, bool is_cached,
                          const Event& host) {
  Block& entry = blocks_.at(block);
  const int device = allocation.stream.device;
  if (allocation.is_counted) {
    const std::optional<Charge> charge = account(device).charge(allocation, is_cached, host);
    if (!charge) refuse(device, allocation.size);
    entry.charge = *charge;
  }
  entry.device = device;
}

void DeviceMemory::discharge(std::byte* block, Event busy_until, bool is_in_backward) {
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) throw std::invalid_argument("this is not a block of device memory");
  const Charge charge = std::exchange(found->second.charge, {});
  if (charge.number == 0) return;
  account(found->second.device).discharge(charge, std::move(busy_until), is_in_backward);
}

std::span<std::byte> DeviceMemory::retire(std::byte* block) {
  discharge(block, {}, /*is_in_backward=*/false);
  return {block, Heap::rounded(blocks_.extract(block).mapped().requested)};
}

void DeviceMemory::release(std::span<std::byte> bytes) {
  card_ ? card_->free(bytes.data()) : heap_->free(bytes.data(), bytes.size());
}

bool DeviceMemory::is_uncharged(const void* block) const {
  const auto found = blocks_.find(block);
  return found != blocks_.end() && found->second.device < 0;
}

int DeviceMemory::device_of(const void* pointer) const {
  const std::span<const std::byte> block = block_of(pointer);
  return block.empty() ? -1 : blocks_.at(block.data()).device;
}

std::span<const std::byte> DeviceMemory::block_of(const void* pointer) const {
  const auto after = blocks_.upper_bound(pointer);
  if (after == blocks_.begin()) return {};
  const auto& [start, block] = *std::prev(after);
  if (address_of(pointer) >= address_of(start) + block.requested) return {};
  return {static_cast<const std::byte*>(start), block.requested};
}

std::uint64_t DeviceMemory::serial_of(const void* pointer) const {
  const std::span<const std::byte> block = block_of(pointer);
  return block.empty() ? 0 : blocks_.at(block.data()).serial;
}

std::uint64_t DeviceMemory::available(int device) const {
  return capacity_ - std::min<std::uint64_t>(node_[physical(device)], capacity_);
}

MemoryStats& DeviceMemory::stats(int device) { return account(device).stats(); }
void DeviceMemory::set_limit(int device, std::uint64_t bytes) { account(device).set_limit(bytes); }
void DeviceMemory::note_failure(int device) { account(device).note_failure(); }

Charge DeviceMemory::charge_of(const void* block) const {
  const auto found = blocks_.find(block);
  return found != blocks_.end() ? found->second.charge : Charge();
}

void DeviceMemory::set_role(const void* block, MemoryRole role) {
  const Charge charge = charge_of(block);
  if (charge.number != 0) account(blocks_.at(block).device).set_role(charge, role);
}

bool DeviceMemory::take_new_peak() {
  bool has_any = false;
  for (const auto& [device, own] : accounts_) has_any |= own->take_new_peak();
  return has_any;
}

void DeviceMemory::empty_cache() {
  for (const auto& [device, own] : accounts_) own->empty_cache();
}

void DeviceMemory::end_graph_pool(std::uint64_t graph_pool) {
  for (const auto& [device, own] : accounts_) own->end_graph_pool(graph_pool);
}

std::vector<MemoryUse> DeviceMemory::uses() const {
  std::vector<MemoryUse> all;
  for (const auto& [device, own] : accounts_) {
    if (!own->was_used()) continue;
    all.push_back(own->use());
    all.back().device = physical(device);
  }
  return all;
}

void DeviceMemory::refuse(int device, std::size_t size) {
  note_failure(device);
  std::string text = fmt::format(
      "Tried to allocate {}. GPU {} has a total capacity of {} of which {} is free.",
      format_size(size), device, format_size(capacity_), format_size(available(device)));
  if (const std::uint64_t limit = account(device).limit(); limit < capacity_) {
    text += fmt::format(" This process is allowed {}.", format_size(limit));
  }
  throw OutOfMemory(text);
}

void poison(std::span<std::byte> bytes) {
  constexpr std::size_t kWholeUpTo = std::size_t{32} << 20U;
  constexpr std::size_t kEnd = std::size_t{1} << 20U;
  const auto fill = [](std::span<std::byte> part) { std::memset(part.data(), 0xFF, part.size()); };
  if (bytes.size() <= kWholeUpTo) return fill(bytes);
  fill(bytes.first(kEnd));
  fill(bytes.last(kEnd));
}

}  // namespace manyrank::sim
