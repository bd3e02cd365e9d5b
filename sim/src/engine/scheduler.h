#pragma once

#include "checks/check.h"
#include "engine/job_state.h"
#include "engine/serial_turns.h"

namespace manyrank::sim {

// Moves a job forward: gives transfers to the fabric when they may start, and lets threads go on
// when their waits are over.
class Scheduler {
 public:
  Scheduler(JobState& job, Checks& checks)
      : job_(job), checks_(checks), turns_(job.controls, job.contexts, job.held) {}

  // Takes the request's contents, and leaves stale ones.
  void submit(ContextId id, Submit& request);
  void cancel(ContextId id, LaneId lane);
  // Gives up all that the context has left unfinished in a world that is over.
  void drop_transfers(ContextId id);
  // Lets the ranks go on whose library raises an error now that this peer is gone.
  void end_waits_that_raise(ContextId gone);
  void start_ready_transfers();
  void finish(TransferId transfer, Bytes result = {});

  // Answers the context's waits that are over, and brings its state up to date.
  void release(ContextId id);
  // The same after a request of that context, which in a serial job may end its turn.
  void release_after_request(ContextId id);

  [[nodiscard]] std::optional<ContextId> turn() const { return turns_.turn(); }
  // Lets another rank run beside the one whose turn it is.
  void lend_turn();

 private:
  // Without a lane, on all.
  void give_up(ContextId id, std::optional<LaneId> lane);
  bool pass_turn();

  JobState& job_;
  Checks& checks_;
  SerialTurns turns_;
  std::vector<ContextId> retired_;  // finished, with no transfer left
};

}  // namespace manyrank::sim
