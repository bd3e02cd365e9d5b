#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "manyrank/sim/graph.h"

namespace manyrank::sim {

// The captures that are under way in one context, and CUDA's rules for them. A broken rule throws
// CaptureError, and mostly invalidates the capture. Not thread-safe.
//
// An event that is recorded in a capture has no point in a stream. It has an entry that names the
// record, on a device of its own.
class StreamCaptures {
 public:
  // An ended capture. Its ops may own memory, so it must be destroyed without the context's lock.
  struct Ended {
    std::shared_ptr<Graph> graph;
    std::optional<CaptureError> error;
  };

  explicit StreamCaptures(const DeviceMemory& memory) : memory_(memory) {}

  void begin(Stream stream);
  Ended end(Stream stream);
  [[nodiscard]] CaptureInfo info(Stream stream) const;

  // Whether such work is for this class, and not for the real streams.
  [[nodiscard]] bool takes(Stream stream) const { return members_.contains(stream); }
  [[nodiscard]] bool takes(const Transfer& transfer) const;
  [[nodiscard]] static bool takes(const Event& event) { return is_captured(event); }

  // The op is left alone if this throws.
  void add(Stream stream, GraphOp& op);
  Event add(const Transfer& transfer);
  Event record(Stream stream);
  // A stream that waits for a captured event joins that capture.
  void wait(Stream stream, const Event& event);

  // These throw if the argument is part of a capture.
  void refuse(Stream stream, std::string_view why);
  void refuse_host_wait(const Event& event);
  void refuse_device_sync(int device);

 private:
  struct Capture {
    std::uint64_t id = 0;
    std::shared_ptr<Graph> graph = std::make_shared<Graph>();
    std::map<Stream, Event> tails;  // vector clocks that count the captured work
    std::uint64_t last_step = 0;
    std::size_t records = 0;
    std::string first_error;
  };
  struct Record {
    std::shared_ptr<Capture> capture;
    std::size_t number = 0;  // in its graph
    Event point;
  };

  static void require_valid(const Capture& capture);
  static void invalidate(Capture& capture, const std::string& detail);
  [[noreturn]] static void fail(Capture& capture, CaptureError::Cause cause,
                                const std::string& detail);
  void join(Stream stream, const Record& record);
  void note_blocks(Graph& graph, std::span<const Access> accesses, std::string_view what,
                   SiteId site) const;

  const DeviceMemory& memory_;
  std::map<Stream, std::shared_ptr<Capture>> members_;
  std::map<std::int64_t, Record> records_;  // of the captures under way, by their entry's index
  std::int64_t last_record_ = 0;
};

}  // namespace manyrank::sim
