#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "manyrank/sim/card.h"
#include "manyrank/sim/heap.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

class OutOfMemory : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Bytes in use on each device of one node. It may lie in memory that processes share.
using Ledger = std::span<std::atomic<std::int64_t>>;

struct Gauge {
  std::int64_t current = 0;
  std::int64_t peak = 0;
  std::int64_t added = 0;
  std::int64_t removed = 0;

  void change(std::int64_t by);
};

// One context's use of one device.
struct MemoryStats {
  Gauge blocks;
  Gauge bytes;  // rounded up to the heap's granule
  Gauge requested_bytes;
  std::int64_t failures = 0;

  void reset_peaks();
  void reset_totals();
};

// One context's blocks of device memory. The cap is the device's, so it counts every context's
// blocks; statistics are the context's own. Not thread-safe.
class DeviceMemory {
 public:
  // `own` mirrors this context's share of `node`, for whoever clears up if the context dies.
  DeviceMemory(std::shared_ptr<Heap> heap, const Topology& topology, Ledger node, Ledger own = {});
  DeviceMemory(DeviceMemory&&) = default;
  ~DeviceMemory();

  // Blocks come from that card from now on. Call before there are any.
  void move_to(std::shared_ptr<CardShare> card) { card_ = std::move(card); }
  [[nodiscard]] CardShare* card() const { return card_.get(); }

  // Device k is the node's `devices[k]` from now on. Call before there are any blocks.
  void show_only(std::vector<int> devices) { shown_ = std::move(devices); }
  // Its number on the node.
  [[nodiscard]] int physical(int device) const {
    return shown_.empty() ? device : shown_.at(device);
  }

  // A block that counts for no device until charge(). Both throw OutOfMemory.
  std::byte* reserve(int device, std::size_t size);
  void charge(std::byte* block, int device);
  // Stops counting the block and returns its bytes, which stay valid until release().
  std::span<std::byte> retire(std::byte* block);
  void release(std::span<std::byte> bytes);

  [[nodiscard]] bool holds(const void* block) const { return blocks_.contains(block); }
  [[nodiscard]] bool empty() const { return blocks_.empty(); }
  [[nodiscard]] bool is_uncharged(const void* block) const;
  // The device of the block that holds this byte, or -1.
  [[nodiscard]] int device_of(const void* pointer) const;
  // The bytes that were asked for, of the block that holds this one. Empty if there is none.
  [[nodiscard]] std::span<const std::byte> block_of(const void* pointer) const;
  // Tells the block that holds this byte from all before it at that address. 0 if there is none.
  [[nodiscard]] std::uint64_t serial_of(const void* pointer) const;
  [[nodiscard]] Heap& heap() const { return *heap_; }
  [[nodiscard]] std::uint64_t available(int device) const;
  MemoryStats& stats(int device) { return stats_.at(device); }
  // Lowers this context's own cap.
  void set_limit(int device, std::uint64_t bytes) { limits_.at(device) = bytes; }

 private:
  struct Block {
    std::size_t requested = 0;
    int device = -1;
    std::uint64_t serial = 0;
  };

  void count(const Block& block, int sign);
  [[noreturn]] void refuse(int device, std::size_t size);

  std::shared_ptr<Heap> heap_;
  std::shared_ptr<CardShare> card_;
  std::uint64_t capacity_;
  Ledger node_;
  Ledger own_;
  std::vector<int> shown_;  // empty if all are
  std::vector<std::uint64_t> limits_;
  std::vector<MemoryStats> stats_;
  std::map<const void*, Block> blocks_;
  std::uint64_t last_serial_ = 0;
};

// Fills fresh memory with 0xFF, a NaN in every float type. Of a block above 32 MiB only the ends
// are filled, so that a huge buffer that nobody touches takes no memory.
void poison(std::span<std::byte> bytes);

}  // namespace manyrank::sim
