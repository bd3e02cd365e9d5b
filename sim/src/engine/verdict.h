#pragma once

#include <set>

#include "engine/scheduler.h"

namespace manyrank::sim {

// Decides when a job's pending errors end it, and with which findings.
class Verdict {
 public:
  // With `gathers`, errors wait until no rank runs or the host calls decide(). Otherwise the first
  // one ends the job.
  Verdict(JobState& job, PendingFindings& findings, const Checks& checks, Scheduler& scheduler,
          bool gathers)
      : job_(job), findings_(findings), checks_(checks), scheduler_(scheduler), gathers_(gathers) {}

  // Ends the job if it has an error.
  void decide();
  void decide_unless_gathering() {
    if (!gathers_) decide();
  }
  void end_with(std::vector<Finding> findings);

  // With `trust_bystanders`, threads that have not used a device are expected to do so yet.
  void look_for_deadlock(bool trust_bystanders);
  // In a job whose `active` contexts are taken to go on.
  void look_for_deadlock_beside(const std::set<ContextId>& active);
  void declare_stall(double seconds, bool even_if_idle);
  // No request will come any more.
  void conclude();

 private:
  void decide_with(std::optional<Finding> finding);

  JobState& job_;
  PendingFindings& findings_;
  const Checks& checks_;
  Scheduler& scheduler_;
  bool gathers_;
  bool is_concluded_ = false;
};

}  // namespace manyrank::sim
