#pragma once

#include <functional>
#include <map>

#include "engine/scheduler.h"

namespace manyrank::sim {

// The program's own timeouts. They run only while a rank that is waited for is busy with something
// other than tensor ops, so that a machine that is slower than a GPU does not make them pass.
class Timeouts {
 public:
  Timeouts(JobState& job, FindingsByWorld& findings, Scheduler& scheduler)
      : job_(job), findings_(findings), scheduler_(scheduler) {}

  void limit(ContextId id, LimitLane request);
  // A wait with this limit has begun.
  void expect(double seconds) {
    if (seconds > 0 && (shortest_ == 0 || seconds < shortest_)) shortest_ = seconds;
  }
  [[nodiscard]] double shortest() const { return shortest_; }
  // See Engine::pass_time.
  void pass(double seconds, const std::function<double(ContextId)>& elsewhere);

 private:
  class Delays;

  // 0 is none.
  [[nodiscard]] double limit_of(TransferId transfer);
  void forget_finished(ContextId id);
  void time_waits(ContextId id, const Delays& delays);
  void time_transfers(ContextId id, const Delays& delays);
  void warn(TransferId transfer, double limit, ContextId late);

  JobState& job_;
  FindingsByWorld& findings_;
  Scheduler& scheduler_;
  double shortest_ = 0;
  PerContext<std::map<LaneId, double>> limits_;
  // A transfer keeps the limit that its lane had when it was submitted.
  PerContext<std::map<Ticket, double>> earlier_limits_;
  // The time that has counted so far, for what was unfinished at the last pass().
  PerContext<std::map<WaitId, double>> of_waits_;
  PerContext<std::map<Ticket, double>> of_transfers_;
};

}  // namespace manyrank::sim
