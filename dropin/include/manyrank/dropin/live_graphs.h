#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace manyrank::dropin {

// The captures whose graph the program still has, as a graph or as an executable one. A part of a
// Session, which libcudart fills in and libnccl reads. Thread-safe.
class LiveGraphs {
 public:
  void add(std::uint64_t capture, std::weak_ptr<const void> graph) {
    const std::lock_guard lock(mutex_);
    std::erase_if(by_capture_, [](const auto& entry) { return entry.second.expired(); });
    by_capture_[capture] = std::move(graph);
  }
  bool contains(std::uint64_t capture) {
    const std::lock_guard lock(mutex_);
    const auto found = by_capture_.find(capture);
    return found != by_capture_.end() && !found->second.expired();
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<const void>> by_capture_;
};

}  // namespace manyrank::dropin
