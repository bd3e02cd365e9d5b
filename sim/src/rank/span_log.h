#pragma once

#include <string_view>
#include <thread>
#include <vector>

#include "rank/engine_client.h"
#include "rank/stream_table.h"

namespace manyrank::sim {

// Collects one context's spans for the timeline, and does nothing if the job has none. Compute time
// is its thread's CPU time, so ranks that share a core do not stretch each other.
class SpanLog {
 public:
  SpanLog(bool is_on, int node, EngineClient& client, StreamTable& streams, DeviceMemory& memory)
      : is_on_(is_on), node_(node), client_(client), streams_(streams), memory_(memory) {}

  void add_op(Stream stream, std::string_view what, SiteId site);
  // Sends the span at once, since the engine must have it before the transfer is matched.
  void add_transfer(Stream stream, Step step, Ticket ticket, std::string_view what, SiteId site);
  // The ops that follow are no part of the last span.
  void close();
  // The time since the last call was manyrank's own, or another rank's.
  void skip();
  void flush();

 private:
  void add(Span span);
  void account();

  bool is_on_;
  int node_;
  EngineClient& client_;
  StreamTable& streams_;
  DeviceMemory& memory_;

  std::vector<Span> spans_;
  bool is_open_ = false;
  std::thread::id thread_;
  double mark_ = 0;
  double spare_seconds_ = 0;
};

}  // namespace manyrank::sim
