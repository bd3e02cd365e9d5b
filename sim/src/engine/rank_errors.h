#pragma once

#include "engine/verdict.h"

namespace manyrank::sim {

// Makes findings of what a rank says about itself: a mistake, an exception, or its exit.
class RankErrors {
 public:
  RankErrors(JobState& job, FindingsByWorld& findings, Checks& checks, Verdict& verdict)
      : job_(job), findings_(findings), checks_(checks), verdict_(verdict) {}

  void flag(ContextId id, Flag flag);
  void fail(ContextId id, Fail failure);
  void exit(ContextId id, Exit exit);

 private:
  void reject_launch(Fail mistake);
  void report_bad_exit(ContextId id, Exit exit);
  // The end is an error only if it leaves a peer waiting.
  void defer(ContextId id, Remark remark, bool by_signal);

  JobState& job_;
  FindingsByWorld& findings_;
  Checks& checks_;
  Verdict& verdict_;
  std::set<WorldId> begun_with_exception_;  // whose first error was one
};

}  // namespace manyrank::sim
