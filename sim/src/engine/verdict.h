#pragma once

#include <set>

#include "engine/scheduler.h"

namespace manyrank::sim {

// Decides when the current world's pending errors end it, and with which findings.
class Verdict {
 public:
  // With `gathers`, errors wait until no rank runs or the host calls decide(). Otherwise the first
  // one ends its world.
  Verdict(JobState& job, FindingsByWorld& findings, Checks& checks, Scheduler& scheduler,
          bool gathers)
      : job_(job), findings_(findings), checks_(checks), scheduler_(scheduler), gathers_(gathers) {}

  // Ends the world if it has an error.
  void decide();
  void decide_unless_gathering() {
    if (!gathers_) decide();
  }
  void end_job_with(std::vector<Finding> findings);

  // With `trust_bystanders`, threads that have not used a device are expected to do so yet.
  void look_for_deadlock(bool trust_bystanders);
  // In a job whose `active` contexts are taken to go on.
  void look_for_deadlock_beside(const std::set<ContextId>& active);

  // These three choose the current world themselves.
  bool declare_stall(double seconds, bool even_if_idle);
  // No request will come from that world any more.
  void end_world(WorldId world);
  // Nor from any other.
  void conclude();

 private:
  void decide_with(std::optional<Finding> finding);
  void end_with(std::vector<Finding> findings);
  void judge_bad_ends();

  JobState& job_;
  FindingsByWorld& findings_;
  Checks& checks_;
  Scheduler& scheduler_;
  bool gathers_;
};

}  // namespace manyrank::sim
