#include "checks/wait_graph.h"

#include <algorithm>

namespace manyrank::sim {

WaitGraph::WaitGraph(const JobState& job, Assumptions assumptions)
    : job_(job), assumptions_(assumptions) {
  for (const ContextId id : job.contexts.ids()) {
    for (const auto& [ticket, transfer] : job.transfers.of(id)) {
      stuck_.insert({id, ticket});
      for (const LaneId lane : transfer.request.lanes) lane_heads_.try_emplace({id, lane}, ticket);
      if (transfer.started) calls_[{id, ticket}] = job.fabric->explain(*job.engine, {id, ticket});
    }
  }
  // Begin with everything stuck, and free what waits only for free things, until nothing changes.
  for (bool changed = true; changed;) {
    changed = false;
    for (const ContextId id : job.contexts.ids()) {
      if (!can_go_on(id) && context_is_free(id)) changed = free_contexts_.insert(id).second;
    }
    changed |= std::erase_if(stuck_, [&](TransferId id) { return transfer_is_free(id); }) != 0;
  }
  std::erase_if(stuck_, [&](TransferId id) { return !job.worlds.is_current(id.context); });
  std::erase_if(calls_, [&](const auto& one) { return !job.worlds.is_current(one.first.context); });
}

bool WaitGraph::context_is_free(ContextId id) const {
  if (job_.contexts[id].state == RankState::finished) return false;
  if (job_.held.has_free_thread(id)) return true;
  // If the ranks of an earlier world are stuck, that world's verdict will let them go on.
  const WorldId world = job_.contexts[id].world;
  if (world != Worlds::kCommand && world < job_.worlds.current()) return true;
  if (assumptions_.active != nullptr && assumptions_.active->contains(id)) return true;
  return std::ranges::any_of(job_.held.of(id), [&](const Await& wait) {
    return ((wait.bystanders || wait.hold == Hold::open_ended) && assumptions_.bystanders_act) ||
           wait.limit.is_expected ||
           (wait.hold == Hold::tensor_op && assumptions_.tensor_ops_queue) ||
           std::ranges::all_of(wait.tickets, [&](Ticket t) { return can_finish({id, t}); });
  });
}

bool WaitGraph::transfer_is_free(TransferId id) const {
  const auto& transfer = job_.transfers[id];
  if (!transfer.started) {
    return std::ranges::all_of(transfer.request.after,
                               [&](Ticket t) { return can_finish({id.context, t}); });
  }
  return std::ranges::all_of(calls_.at(id), [&](const StuckCall& call) {
    const auto is_met = [&](const Need& need) { return can_meet(need); };
    return call.needs_any ? std::ranges::any_of(call.needs, is_met)
                          : std::ranges::all_of(call.needs, is_met);
  });
}

bool WaitGraph::can_meet(const Need& need) const {
  if (!need.context) return job_.contexts.admits_newcomers() || anyone_can_go_on();
  if (need.lane) {
    const auto head = lane_heads_.find({*need.context, *need.lane});
    if (head != lane_heads_.end()) return can_finish({*need.context, head->second});
  }
  return can_go_on(*need.context);
}

}  // namespace manyrank::sim
