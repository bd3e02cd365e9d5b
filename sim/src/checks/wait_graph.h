#pragma once

#include <map>
#include <set>
#include <vector>

#include "engine/job_state.h"

namespace manyrank::sim {

// Works out which transfers can still finish and which contexts can still make calls.
//
// A queued transfer waits for those before it. A started one waits for a call from each missing
// peer, which cannot come before that peer's oldest unfinished transfer on the same lane or, if
// there is none, before the peer's program goes on. A held thread waits for transfers. Whatever
// might happen is assumed to, so that "stuck" is a proof. All worlds go into that, but the answers
// are for the transfers of the current one.
class WaitGraph {
 public:
  struct Assumptions {
    // Threads that have not used a device yet will do so, and open-ended waits will end.
    bool bystanders_act = false;
    bool tensor_ops_queue = false;  // a held tensor op lets its thread go on, as on a real GPU
    const std::set<ContextId>* active = nullptr;  // contexts that go on, whatever they wait for
  };

  WaitGraph(const JobState& job, Assumptions assumptions);

  [[nodiscard]] bool can_finish(TransferId transfer) const { return !stuck_.contains(transfer); }
  [[nodiscard]] bool can_go_on(ContextId context) const { return free_contexts_.contains(context); }
  [[nodiscard]] bool anything_stuck() const { return !stuck_.empty(); }
  [[nodiscard]] bool anyone_can_go_on() const { return !free_contexts_.empty(); }
  [[nodiscard]] bool can_meet(const Need& need) const;
  // The unfinished calls of each started transfer.
  [[nodiscard]] const std::map<TransferId, std::vector<StuckCall>>& calls() const { return calls_; }

 private:
  [[nodiscard]] bool context_is_free(ContextId id) const;
  [[nodiscard]] bool transfer_is_free(TransferId id) const;

  const JobState& job_;
  Assumptions assumptions_;
  std::map<TransferId, std::vector<StuckCall>> calls_;
  std::map<std::pair<ContextId, LaneId>, Ticket> lane_heads_;
  std::set<TransferId> stuck_;
  std::set<ContextId> free_contexts_;
};

}  // namespace manyrank::sim
