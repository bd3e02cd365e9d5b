// Gathers the spans and matches of a job that has asked for a trace or a page.

#include "report/timeline.h"

#include <fmt/format.h>

#include "checks/check.h"

namespace manyrank::sim {
namespace {

class TimelineCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::SpansAdded& event) override {
    timeline_.add(event.context, std::move(event.spans));
  }
  void on(const event::CallsMatched& event) override { timeline_.add(event.match); }

  void on(const event::Reporting& event) override {
    event.report.trace = to_trace_events(job_, timeline_);
    if (!timeline_.is_cut_short()) return;
    event.report.notices.insert(
        fmt::format("the timeline ends after {} spans", Timeline::kMostSpans));
  }

 private:
  Timeline timeline_;
};

}  // namespace

std::unique_ptr<Check> make_timeline_check(const CheckSetup& setup) {
  return setup.job.controls.wants_timeline() ? std::make_unique<TimelineCheck>(setup) : nullptr;
}

}  // namespace manyrank::sim
