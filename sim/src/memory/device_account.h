#pragma once

#include <deque>

#include "manyrank/sim/device_memory.h"
#include "memory/holdings.h"
#include "memory/segment_cache.h"

namespace manyrank::sim {

// What one context takes of one device: its blocks, the cache behind them, and its peaks.
class DeviceAccount {
 public:
  // `of_device` has all contexts' reserved bytes. `own`, which may be null, mirrors this one's.
  DeviceAccount(std::uint64_t capacity, std::atomic<std::int64_t>& of_device,
                std::atomic<std::int64_t>* own)
      : capacity_(capacity), limit_(capacity), of_device_(of_device), own_(own) {}
  DeviceAccount(const DeviceAccount&) = delete;
  DeviceAccount& operator=(const DeviceAccount&) = delete;
  ~DeviceAccount() { give_back(stats_.reserved_bytes.current); }

  // Through the cache, or straight from the device as with cudaMalloc. `host` is what the CPU has
  // waited for. Nothing if there is no room.
  std::optional<Charge> charge(const Allocation& request, bool is_cached, const Event& host);
  // The cache gets the block back once the work before `busy_until` is done.
  void discharge(const Charge& charge, Event busy_until, bool is_in_backward);
  void empty_cache();
  void end_graph_pool(std::uint64_t graph_pool) { cache_.end_graph_pool(graph_pool); }
  void note_failure();

  void set_role(const Charge& charge, MemoryRole role) { holdings_.set_role(charge.number, role); }
  // See DeviceMemory.
  bool take_new_peak();

  [[nodiscard]] MemoryUse use() const;
  [[nodiscard]] bool was_used() const { return peak_allocated_ != 0 || use_.has_failed; }
  MemoryStats& stats() { return stats_; }
  [[nodiscard]] std::uint64_t limit() const { return limit_; }
  void set_limit(std::uint64_t bytes) { limit_ = bytes; }

 private:
  // A freed block that another stream may still use.
  struct Busy {
    Charge charge;
    Event until;
    std::uint64_t freed_after = 0;  // that many allocations
  };

  std::optional<SegmentCache::Block> take_from_cache(const Allocation& request);
  void take_back(const Charge& charge);
  void take_back_finished(const Event& host);
  bool reserve(std::uint64_t bytes);
  void give_back(std::int64_t bytes);
  void note_peaks();

  std::uint64_t capacity_;
  std::uint64_t limit_;
  std::atomic<std::int64_t>& of_device_;
  std::atomic<std::int64_t>* own_;
  SegmentCache cache_;
  std::deque<Busy> busy_;
  Holdings holdings_;
  MemoryStats stats_;
  MemoryUse use_;  // without the blocks, which holdings_ has
  std::uint64_t allocations_ = 0;
  std::int64_t peak_allocated_ = 0;
  bool has_new_peak_ = false;
  bool has_taken_tie_ = false;
};

}  // namespace manyrank::sim
