#include "hosts/program_clock.h"

#include <algorithm>

#include "manyrank/sim/context.h"

namespace manyrank::sim {

double ProgramClock::interval(const Engine& engine) {
  constexpr double kLooksPerTimeout = 20;
  constexpr double kShortest = 0.01;
  constexpr double kLongest = 5;
  const double timeout = engine.shortest_timeout();
  return timeout == 0 ? kLongest : std::clamp(timeout / kLooksPerTimeout, kShortest, kLongest);
}

void ProgramClock::check(Engine& engine, double now) {
  if (engine.shortest_timeout() == 0 || engine.is_paused()) {
    last_ = now;
    return samples_.clear();
  }
  if (now - last_ < interval(engine)) return;
  const double seconds = now - std::exchange(last_, now);
  const std::map<ContextId, Sample> before = std::exchange(samples_, {});
  engine.pass_time(seconds, [&](ContextId id) {
    const std::optional<Activity> activity = read_activity_ ? read_activity_(id) : std::nullopt;
    if (!activity) return 0.0;
    const Sample& sample = samples_[id] = {activity->work, os::times_of(activity->process)};
    return before.contains(id) ? time_elsewhere(before.at(id), sample, seconds) : 0.0;
  });
}

// A rank that has run some op in the interval is elsewhere only while it sleeps, since the Python
// around its ops is slower here too. Waiting for a core never counts.
double ProgramClock::time_elsewhere(const Sample& before, const Sample& after, double seconds) {
  if (before.work % TensorWork::kEnded != 0 || after.work % TensorWork::kEnded != 0) return 0;
  const bool has_run_ops = before.work != after.work;
  if (!before.times || !after.times) return has_run_ops ? 0 : seconds;
  seconds -= after.times->waiting_for_a_core - before.times->waiting_for_a_core;
  if (has_run_ops) seconds -= after.times->running - before.times->running;
  return std::max(seconds, 0.0);
}

}  // namespace manyrank::sim
