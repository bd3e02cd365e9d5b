#pragma once

#include "engine/verdict.h"

namespace manyrank::sim {

// Takes contexts from one world to the next, and ends the worlds that they have all left.
class WorldChanges {
 public:
  WorldChanges(JobState& job, Checks& checks, Scheduler& scheduler, Verdict& verdict)
      : job_(job), checks_(checks), scheduler_(scheduler), verdict_(verdict) {}

  void identify(ContextId id, const Identify& self);
  void leave(ContextId id, const std::string& name);
  void note_test(ContextId id, Test test);
  void note_device(ContextId id, const UseDevice& use);
  void note_exit(ContextId id);
  // Ends the worlds of a test's run that no rank is in any more, even if some have never come.
  void end_deserted_worlds(std::uint64_t run);

 private:
  // A context that has no name leaves a world that has failed, and starts clean.
  void start_afresh_if_free(ContextId id);
  void after_move(ContextId id, WorldId from);
  void end_if_deserted(WorldId world, bool expects_missing_ranks);

  JobState& job_;
  Checks& checks_;
  Scheduler& scheduler_;
  Verdict& verdict_;
  PerContext<std::vector<UseDevice>> early_devices_;  // used before the context had a world's name
};

}  // namespace manyrank::sim
