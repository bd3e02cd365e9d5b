#pragma once

#include <thread>
#include <utility>
#include <vector>

#include "manyrank/sim/os.h"
#include "manyrank/sim/request.h"
#include "rank/access_log.h"

namespace manyrank::sim {

// Collects one context's spans. Compute time is its thread's CPU time, so ranks that share a core
// do not stretch each other. Not thread-safe.
class SpanLog {
 public:
  // The ops that follow are no part of the last span.
  void close() {
    account();
    is_open_ = false;
  }
  // The time since the last call was manyrank's own, or another rank's.
  void skip() { mark_ = os::thread_cpu_seconds(); }

  void add(Span span, Past past) {
    account();
    if (is_open_ && continues(spans_.back(), span)) {
      Span& last = spans_.back();
      if (span.name != last.name && !last.name.ends_with("...")) last.name += ", ...";
      last.step = span.step;
      last.memory = std::max(last.memory, span.memory);
      return;
    }
    Event before = past.tail;
    before.include(past.host);
    span.after = before.entries();
    is_open_ = span.ticket == Ticket{};
    if (is_open_) span.seconds = std::exchange(spare_seconds_, 0);
    spans_.push_back(std::move(span));
  }

  [[nodiscard]] std::size_t size() const { return spans_.size(); }
  std::vector<Span> take() {
    close();
    return std::exchange(spans_, {});
  }

 private:
  static bool continues(const Span& last, const Span& next) {
    return next.ticket == Ticket{} && last.stream == next.stream && last.site == next.site &&
           last.backward == next.backward;
  }

  // Time between spans goes to the next one.
  void account() {
    const double before = std::exchange(mark_, os::thread_cpu_seconds());
    const std::thread::id own = std::this_thread::get_id();
    if (std::exchange(thread_, own) != own) return;
    (is_open_ ? spans_.back().seconds : spare_seconds_) += mark_ - before;
  }

  std::vector<Span> spans_;
  bool is_open_ = false;
  std::thread::id thread_;
  double mark_ = 0;
  double spare_seconds_ = 0;
};

}  // namespace manyrank::sim
