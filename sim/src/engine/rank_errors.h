#pragma once

#include "engine/verdict.h"

namespace manyrank::sim {

// Makes findings of what a rank says about itself: a mistake, an exception, or its exit.
class RankErrors {
 public:
  RankErrors(JobState& job, PendingFindings& findings, const Checks& checks, Verdict& verdict)
      : job_(job), findings_(findings), checks_(checks), verdict_(verdict) {}

  void flag(ContextId id, Flag flag);
  void fail(ContextId id, Fail failure);
  void exit(ContextId id, Exit exit);

 private:
  void report_bad_exit(ContextId id, Exit exit);

  JobState& job_;
  PendingFindings& findings_;
  const Checks& checks_;
  Verdict& verdict_;
  bool first_error_is_exception_ = false;
};

}  // namespace manyrank::sim
