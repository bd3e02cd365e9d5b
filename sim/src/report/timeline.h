#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "manyrank/sim/match.h"
#include "manyrank/sim/request.h"

namespace manyrank::sim {

struct JobState;

// Places the ranks' spans in time. A span begins when all that it comes after has ended. A match
// begins when its last party is ready, and takes the time that the fabric gives it.
class Timeline {
 public:
  static constexpr std::size_t kMostSpans = 200000;
  static constexpr double kNever = -1;

  struct Placed {
    Span span;
    std::vector<Role> roles;
    double ready = kNever;
    double start = kNever;  // later than `ready` while a transfer waits for its peers
    double end = kNever;
  };
  struct Track {
    int node = 0;
    std::vector<Placed> spans;  // by step
  };
  using Tracks = std::map<ContextId, Track>;
  using Traffic = std::map<std::pair<int, int>, std::uint64_t>;

  void add(ContextId context, AddSpans request);
  void add(const std::shared_ptr<const Match>& match);

  [[nodiscard]] bool is_cut_short() const { return count_ >= kMostSpans; }
  [[nodiscard]] Tracks lay_out(const JobState& job) const;
  [[nodiscard]] const Traffic& traffic() const { return traffic_; }

 private:
  class Layout;

  Tracks tracks_;
  std::map<TransferId, std::size_t> transfers_;  // where in its track each is
  Traffic traffic_;
  std::size_t count_ = 0;
};

// In the trace event format that Perfetto and Chrome read.
std::string to_trace_events(const JobState& job, const Timeline& timeline);

}  // namespace manyrank::sim
