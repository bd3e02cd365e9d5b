#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/job_state.h"
#include "manyrank/sim/explanation.h"
#include "report/timeline.h"

namespace manyrank::sim {
namespace {

using Json = nlohmann::json;

constexpr int kTraceFormat = 1;
constexpr const char* kCaveat =
    "This timeline is no prediction. Ops take the CPU time that their own rank spent on them. "
    "Transfers follow a simple model of latency and bandwidth.";

// Whole nanoseconds, so that neighbours do not overlap by a rounding.
double microseconds(double seconds) { return std::round(seconds * 1e9) / 1e3; }

class EventWriter {
 public:
  EventWriter(const JobState& job, double horizon) : job_(job), horizon_(horizon) {}

  void add(ContextId context, const Timeline::Track& track) {
    context_ = context;
    const int rank = job_.contexts[context].rank;
    name("process_name", ++process_, 0, rank < 0 ? "no rank" : fmt::format("rank {}", rank));
    add_event({{"ph", "M"},
               {"name", "process_sort_index"},
               {"pid", process_},
               {"args", {{"sort_index", process_}}}});
    std::map<Stream, bool> computes;
    for (const Timeline::Placed& one : track.spans)
      computes[one.span.stream] |= one.span.ticket == Ticket{};
    std::map<Stream, int> threads;
    for (const auto& [stream, has_ops] : computes) {
      const int thread = threads[stream] =
          process_ * kThreadsPerProcess + static_cast<int>(threads.size());
      const std::string kind = fmt::format("{}stream {}", has_ops ? "" : "NCCL ", stream.index);
      name("thread_name", process_, thread,
           fmt::format("cuda:{} {}", stream.device, stream.index == 0 ? "default stream" : kind));
    }
    std::map<int, std::map<double, std::int64_t>> memory;
    for (const Timeline::Placed& one : track.spans) {
      if (one.ready == Timeline::kNever) continue;
      add_span(one, threads[one.span.stream]);
      std::int64_t& bytes = memory[one.span.stream.device][one.ready];
      bytes = std::max(bytes, one.span.memory);
    }
    for (const auto& [device, samples] : memory) add_memory(device, samples);
  }

  std::string events;

 private:
  static constexpr int kThreadsPerProcess = 10000;

  void add_event(const Json& event) {
    events += events.empty() ? "\n" : ",\n";
    events += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  void name(const char* what, int process, int thread, const std::string& text) {
    add_event({{"ph", "M"},
               {"name", what},
               {"pid", process},
               {"tid", thread},
               {"args", {{"name", text}}}});
  }

  void add_span(const Timeline::Placed& one, int thread) {
    const Span& span = one.span;
    const auto slice = [&](const char* category, const std::string& name, double from, double to) {
      const double begin = microseconds(from);
      add_event({{"ph", "X"},
                 {"cat", category},
                 {"name", name},
                 {"pid", process_},
                 {"tid", thread},
                 {"ts", begin},
                 {"dur", std::round((microseconds(to) - begin) * 1e3) / 1e3},
                 {"args", {{"site", name_site(job_.contexts.site(context_, span.site))}}}});
    };
    std::string what = span.name.starts_with("aten::") ? span.name.substr(6) : span.name;
    // The calls of a batch are matched in any order.
    if (!one.roles.empty()) what = std::ranges::min(one.roles, {}, &Role::what).what();
    if (one.roles.size() > 1) what += fmt::format(" and {} more", one.roles.size() - 1);
    if (one.end == Timeline::kNever)
      return slice("stuck", what + " never finishes", one.ready, horizon_);
    if (span.ticket == Ticket{})
      return slice(span.backward ? "backward" : "compute", what, one.start, one.end);
    if (one.start > one.ready) slice("wait", "waiting: " + what, one.ready, one.start);
    slice("transfer", what, one.start, one.end);
  }

  void add_memory(int device, const std::map<double, std::int64_t>& samples) {
    std::int64_t last = -1;
    for (const auto& [time, bytes] : samples) {
      if (std::exchange(last, bytes) == bytes) continue;
      add_event({{"ph", "C"},
                 {"name", fmt::format("cuda:{} memory", device)},
                 {"pid", process_},
                 {"ts", microseconds(time)},
                 {"args", {{"bytes", bytes}}}});
    }
  }

  const JobState& job_;
  double horizon_;
  ContextId context_{};
  int process_ = 999;  // Perfetto shows it after the name, where 1 would look like a rank
};

}  // namespace

std::string to_trace_events(const JobState& job, const Timeline& timeline) {
  const Timeline::Tracks tracks = timeline.lay_out(job);
  double last = 0;
  std::vector<ContextId> order;
  for (const auto& [context, track] : tracks) {
    order.push_back(context);
    for (const Timeline::Placed& one : track.spans) last = std::max({last, one.ready, one.end});
  }
  std::ranges::stable_sort(order, {}, [&](ContextId id) { return job.contexts[id].rank; });
  EventWriter writer(job, last * 1.2 + 1e-5);
  for (const ContextId context : order) writer.add(context, tracks.at(context));

  Json about{{"format", kTraceFormat},
             {"note", kCaveat},
             {"cut_short", timeline.is_cut_short()},
             {"traffic", Json::array()}};
  for (const auto& [ranks, bytes] : timeline.traffic()) {
    about["traffic"].push_back({{"from", ranks.first}, {"to", ranks.second}, {"bytes", bytes}});
  }
  return fmt::format("{{\"traceEvents\":[{}\n],\"otherData\":{}}}\n", writer.events, about.dump());
}

}  // namespace manyrank::sim
