#pragma once

#include "distributed/flight_recorder.h"

namespace manyrank::pytorch {

// Numbers a group's calls, and enters them in the flight recorder. Thread-safe.
class CallLog {
 public:
  // What a call has only once it is queued.
  struct Queued {
    std::chrono::milliseconds timeout{};
    std::shared_ptr<CallProgress> progress;
    bool is_captured = false;  // by a CUDA graph, and so not recorded
  };

  explicit CallLog(GroupLabel group);

  // PyTorch names a group only after it has made the backend.
  void name_group(const std::string& name, const std::string& description);
  CallLabel add(const MethodCall& call, const Queued& queued);
  // The classic backend gives the calls up to a Method::coalesced one number. These two are for
  // its beginning, and for an end with no calls.
  void begin_coalescing();
  void end_coalescing();

  [[nodiscard]] std::uint64_t collectives();

 private:
  struct Coalescing {
    bool has_collective = false;
    bool has_p2p = false;
  };

  // Advances the counts, and returns an entry that has them.
  FlightRecorder::Entry count(Method method);
  void record(FlightRecorder::Entry entry, const MethodCall& call);

  FlightRecorder& recorder_;
  std::mutex mutex_;
  std::shared_ptr<const GroupLabel> group_;
  std::uint64_t collectives_ = 0;
  std::uint64_t sends_and_receives_ = 0;
  std::uint64_t operations_ = 0;
  std::optional<Coalescing> coalescing_;
};

// "send 0->1" for "send". Any other name stays as it is.
std::string with_peers(const char* name, const MethodCall& call, int rank);

}  // namespace manyrank::pytorch
