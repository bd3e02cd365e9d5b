#pragma once

#include <torch/csrc/profiler/combined_traceback.h>

#include <deque>
#include <map>
#include <thread>

#include "distributed/channel.h"
#include "distributed/methods.h"

namespace manyrank::pytorch {

// A rank's latest calls, as PyTorch's flight recorder keeps them. PyTorch's own is not exported,
// and thread ranks would share it. Thread-safe.
class FlightRecorder {
 public:
  struct Operand {
    c10::DimVector sizes;
    at::ScalarType type{};
  };

  struct Entry {
    std::shared_ptr<const GroupLabel> group;
    std::string name;
    std::uint64_t collectives = 0;  // the group's counts, with this call
    std::uint64_t sends_and_receives = 0;
    std::uint64_t operations = 0;
    bool is_p2p = false;
    std::vector<Operand> inputs;
    std::vector<Operand> outputs;
    std::chrono::milliseconds timeout{};
    std::shared_ptr<CallProgress> progress;  // none for a part of a coalesced call

    // Filled in by add().
    std::uint64_t id = 0;
    std::chrono::system_clock::time_point created;
    std::thread::id thread;
    std::string thread_name;
    std::shared_ptr<torch::CapturedTraceback> stack;
  };

  // Reads the size of the buffer from the environment.
  FlightRecorder();
  static FlightRecorder& of_this_rank();

  [[nodiscard]] bool is_on() const { return capacity_ > 0; }
  int new_group_id() { return next_group_++; }
  void add(Entry entry);
  // Forgets the entries, but not their groups.
  void reset();

  std::deque<Entry> entries();
  std::vector<std::shared_ptr<const GroupLabel>> groups();

 private:
  int capacity_;
  std::atomic<int> next_group_ = 0;
  std::mutex mutex_;
  std::uint64_t next_entry_ = 0;
  std::deque<Entry> entries_;
  std::map<int, std::shared_ptr<const GroupLabel>> groups_;
};

}  // namespace manyrank::pytorch
