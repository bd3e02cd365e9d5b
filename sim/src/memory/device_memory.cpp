#include "manyrank/sim/device_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

void Gauge::change(std::int64_t by) {
  current += by;
  peak = std::max(peak, current);
  (by > 0 ? added : removed) += std::abs(by);
}

void MemoryStats::reset_peaks() {
  for (Gauge* gauge : {&blocks, &bytes, &requested_bytes}) gauge->peak = gauge->current;
}

void MemoryStats::reset_totals() {
  for (Gauge* gauge : {&blocks, &bytes, &requested_bytes}) gauge->added = gauge->removed = 0;
  failures = 0;
}

DeviceMemory::DeviceMemory(std::shared_ptr<Heap> heap, const Topology& topology, Ledger node,
                           Ledger own)
    : heap_(std::move(heap)),
      capacity_(topology.device_memory),
      node_(node),
      own_(own),
      limits_(topology.devices_per_node, capacity_),
      stats_(topology.devices_per_node) {}

// The blocks stay in the heap, because transfers that the context left behind may use them.
DeviceMemory::~DeviceMemory() {
  for (const auto& [pointer, block] : blocks_) {
    if (block.device >= 0) count(block, -1);
  }
}

std::byte* DeviceMemory::reserve(int device, std::size_t size) {
  if (device < 0 || device >= std::ssize(stats_)) {
    throw std::invalid_argument(
        fmt::format("invalid device {}: this node has {}", device, stats_.size()));
  }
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
  Block& entry = blocks_.at(block);
  const Block charged{entry.requested, device, entry.serial};
  const std::size_t size = Heap::rounded(entry.requested);
  if (stats(device).bytes.current + size > limits_.at(device)) refuse(device, entry.requested);
  // Another process may be charging the same device.
  std::atomic<std::int64_t>& used = node_[physical(device)];
  std::int64_t before = used;
  do {
    if (before + size > capacity_) refuse(device, entry.requested);
  } while (!used.compare_exchange_weak(before, before + static_cast<std::int64_t>(size)));
  count(charged, +1);
  entry = charged;
}

std::span<std::byte> DeviceMemory::retire(std::byte* block) {
  const auto entry = blocks_.extract(block);
  if (entry.empty()) throw std::invalid_argument("this is not a block of device memory");
  if (entry.mapped().device >= 0) count(entry.mapped(), -1);
  return {block, Heap::rounded(entry.mapped().requested)};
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

void DeviceMemory::count(const Block& block, int sign) {
  const auto bytes = sign * static_cast<std::int64_t>(Heap::rounded(block.requested));
  if (sign < 0) node_[physical(block.device)] += bytes;  // charge() has added them
  if (!own_.empty()) own_[physical(block.device)] += bytes;
  MemoryStats& device = stats_[block.device];
  device.blocks.change(sign);
  device.bytes.change(bytes);
  device.requested_bytes.change(sign * static_cast<std::int64_t>(block.requested));
}

void DeviceMemory::refuse(int device, std::size_t size) {
  ++stats(device).failures;
  std::string text = fmt::format(
      "Tried to allocate {}. GPU {} has a total capacity of {} of which {} is free.",
      format_size(size), device, format_size(capacity_), format_size(available(device)));
  if (limits_.at(device) < capacity_) {
    text += fmt::format(" This process is allowed {}.", format_size(limits_.at(device)));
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
