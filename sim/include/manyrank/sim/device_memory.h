#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "manyrank/sim/card.h"
#include "manyrank/sim/heap.h"
#include "manyrank/sim/memory_use.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

class OutOfMemory : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Bytes reserved on each device of one node. It may lie in memory that processes share.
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
  Gauge bytes;  // of those blocks, which the allocator has rounded up
  Gauge requested_bytes;
  std::int64_t failures = 0;
  Gauge active_bytes;    // with the freed blocks that another stream may still use
  Gauge reserved_bytes;  // with the cache too
  Gauge segments;
  std::int64_t retries = 0;  // allocations for which the cache was emptied

  void reset_peaks();
  void reset_totals();
};

// What a block takes of its device.
struct Charge {
  std::uint64_t number = 0;   // 0 if it takes nothing
  std::uint64_t address = 0;  // in the model of the cache; 0 if it does not go through that
  std::int64_t bytes = 0;
  std::int64_t requested = 0;
  Stream stream;  // whose pool it is in
};

class DeviceAccount;

// One context's blocks of device memory. The cap is the device's, so it counts what every context
// has reserved; statistics are the context's own. Not thread-safe.
class DeviceMemory {
 public:
  // `own` mirrors this context's share of `node`, for whoever clears up if the context dies.
  DeviceMemory(std::shared_ptr<Heap> heap, const Topology& topology, Ledger node, Ledger own = {});
  DeviceMemory(DeviceMemory&&) noexcept;
  ~DeviceMemory();

  // Blocks come from that card from now on. Call before there are any.
  void move_to(std::shared_ptr<CardShare> card) { card_ = std::move(card); }
  [[nodiscard]] CardShare* card() const { return card_.get(); }

  // Device k is the node's `devices[k]` from now on. Call before there are any blocks.
  void show_only(std::vector<int> devices);
  // Its number on the node.
  [[nodiscard]] int physical(int device) const {
    return shown_.empty() ? device : shown_.at(device);
  }

  // A block that counts for no device until charge(). Both throw OutOfMemory.
  std::byte* reserve(int device, std::size_t size);
  void charge(std::byte* block, int device);
  // The same through a model of PyTorch's caching allocator. `host` is what the CPU has waited for.
  void charge(std::byte* block, const Allocation& allocation, const Event& host);
  // Stops counting the block, which stays on its device. The cache cannot give the room out again
  // before `busy_until`.
  void discharge(std::byte* block, Event busy_until, bool is_in_backward);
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
  MemoryStats& stats(int device);
  // Lowers this context's own cap.
  void set_limit(int device, std::uint64_t bytes);
  // Counts an allocation that has failed.
  void note_failure(int device);

  // Of the block that begins here. Its bytes are 0 if there is none.
  [[nodiscard]] Charge charge_of(const void* block) const;
  void set_role(const void* block, MemoryRole role);
  // Whether a device has had a new peak since the last call, so that its blocks need their roles.
  // An equal peak then takes its place once, since a loop's second round knows more roles.
  bool take_new_peak();
  void empty_cache();
  void end_graph_pool(std::uint64_t graph_pool);
  // For each device that has had a block.
  [[nodiscard]] std::vector<MemoryUse> uses() const;

 private:
  struct Block {
    std::size_t requested = 0;
    int device = -1;
    std::uint64_t serial = 0;
    Charge charge;
  };

  DeviceAccount& account(int device);
  void charge(std::byte* block, const Allocation& allocation, bool is_cached, const Event& host);
  [[noreturn]] void refuse(int device, std::size_t size);

  std::shared_ptr<Heap> heap_;
  std::shared_ptr<CardShare> card_;
  std::uint64_t capacity_;
  Ledger node_;
  Ledger own_;
  std::vector<int> shown_;  // empty if all are
  int devices_;
  std::map<int, std::unique_ptr<DeviceAccount>> accounts_;  // each made at first need
  std::map<const void*, Block> blocks_;
  std::uint64_t last_serial_ = 0;
};

// Fills fresh memory with 0xFF, a NaN in every float type. Of a block above 32 MiB only the ends
// are filled, so that a huge buffer that nobody touches takes no memory.
void poison(std::span<std::byte> bytes);

}  // namespace manyrank::sim
