#pragma once

// CUDA graphs. Work that is put on a capturing stream is recorded and does not run. Each launch of
// the graph then queues it on the context, with all checks.

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "manyrank/sim/context.h"

namespace manyrank::sim {

// What CUDA refuses during a capture. Its text begins with CUDA's own.
class CaptureError : public std::runtime_error {
 public:
  enum class Cause : std::uint8_t {
    illegal_state,   // the stream captures already, or does not capture
    unsupported,     // such as a host sync
    invalidated,     // the capture has had an error before
    merge,           // of two captures
    unmatched,       // another stream has begun the capture
    unjoined,        // a stream has left the first one, and has not come back
    isolation,       // a wait for work outside the capture
    implicit,        // the default stream would take part
    captured_event,  // a query of a captured event, or a host sync on it
  };

  CaptureError(Cause cause, const std::string& detail);

  Cause cause;
};

struct CaptureInfo {
  std::uint64_t id = 0;  // unique in the process, or 0 if the stream does not capture
  bool is_invalidated = false;

  explicit operator bool() const { return id != 0; }
};

// Whether the event was recorded in a capture.
bool is_captured(const Event& event);

// An op as a graph records it.
struct GraphOp {
  std::string what;
  SiteId site{};
  std::vector<Access> accesses;  // these bytes must outlive the launches
  // Announces the op on the stream of this launch, and runs it.
  std::function<void(Stream)> run;
};

class Graph {
 public:
  // Queues the work after that of `stream`, and after the graph's last launch. Whatever follows on
  // `stream` comes after all of it. Reports memory that has been freed since the capture.
  // The context must be the one that captured it. Thread-safe, but two threads' launches that
  // overlap have no order.
  void launch(Context& context, Stream stream);
  // Takes a copy of the other's work in place of its own. The launches of the two stay unordered.
  // Not during a launch.
  void copy_work_of(const Graph& other);

  [[nodiscard]] int device() const { return origin_.device; }
  // The number of its ops and transfers.
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] bool has_transfers() const;

  // An op or a transfer, without its arguments.
  struct Outline {
    std::string what;
    std::set<std::size_t> after;  // the indices of those that it waits for directly

    bool operator==(const Outline&) const = default;
  };
  // In the order of their capture.
  [[nodiscard]] std::vector<Outline> outline() const;

 private:
  friend class StreamCaptures;

  struct Op {
    Stream stream;
    std::string what;
    std::function<void(Stream)> run;
  };
  // An event's record. They are numbered in their order.
  struct Record {
    Stream stream;
  };
  struct Wait {
    Stream stream;
    std::size_t record = 0;
  };
  // The first use of a block.
  struct BlockUse {
    Address address{};
    std::string what;
    SiteId site{};
  };

  Stream stand_in_for(Context& context, Stream captured);
  void report_freed_memory(Context& context) const;

  Stream origin_;
  std::vector<std::variant<Op, Transfer, Record, Wait>> nodes_;
  std::map<std::uint64_t, BlockUse> blocks_;  // by DeviceMemory's serial number
  std::mutex mutex_;                          // for the next two fields
  // At a launch, each other stream of the capture has a stand-in that nothing else uses.
  std::map<Stream, Stream> stand_ins_;
  Event last_launch_;
};

}  // namespace manyrank::sim
