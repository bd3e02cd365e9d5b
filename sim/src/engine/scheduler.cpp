#include "engine/scheduler.h"

#include <algorithm>

namespace manyrank::sim {

void Scheduler::submit(ContextId id, Submit& request) {
  if (request.site != SiteId{}) job_.contexts[id].last_site = request.site;
  checks_.publish(event::TransferSubmitted{id, request});
  if (request.device >= 0) {
    checks_.publish(event::TransferQueued{{id, request.ticket}, request.device});
  }
  job_.transfers.add(id, request);
}

void Scheduler::cancel(ContextId id, LaneId lane) { give_up(id, lane); }
void Scheduler::drop_transfers(ContextId id) { give_up(id, std::nullopt); }

void Scheduler::give_up(ContextId id, std::optional<LaneId> lane) {
  std::vector<Ticket> cancelled;
  for (const auto& [ticket, transfer] : job_.transfers.of(id)) {
    if (lane && std::ranges::count(transfer.request.lanes, *lane) == 0) continue;
    if (transfer.started) job_.fabric->cancel({id, ticket});
    cancelled.push_back(ticket);
  }
  for (const Ticket ticket : cancelled) finish({id, ticket});
}

void Scheduler::end_waits_that_raise(ContextId gone) {
  const auto raises = [&](const StuckCall& call) {
    return call.may_raise && std::ranges::count(call.needs, gone, &Need::context) != 0;
  };
  std::vector<TransferId> ended;
  for (const ContextId id : job_.contexts.ids()) {
    for (const auto& [ticket, node] : job_.transfers.of(id)) {
      if (!node.started || !node.request.lanes.empty()) continue;  // Gloo's calls are on no lane
      const TransferId transfer{id, ticket};
      if (std::ranges::any_of(job_.fabric->explain(*job_.engine, transfer), raises)) {
        ended.push_back(transfer);
      }
    }
  }
  for (const TransferId transfer : ended) {
    job_.fabric->cancel(transfer);
    finish(transfer);
  }
}

void Scheduler::start_ready_transfers() {
  while (!job_.is_over()) {
    const std::optional<TransferId> transfer = job_.transfers.start_next();
    if (!transfer) return;
    job_.worlds.work_for(transfer->context);
    if (job_.has_verdict()) continue;
    const Submit& request = job_.transfers[*transfer].request;
    if (request.severs) {
      job_.fabric->sever(*job_.engine, transfer->context, request.lanes.at(0));
      finish(*transfer);
    } else {
      job_.fabric->start(*job_.engine, *transfer, request);
    }
  }
}

void Scheduler::finish(TransferId transfer, Bytes result) {
  job_.transfers.finish(transfer, std::move(result));
  checks_.publish(event::TransferFinished{transfer});
  release(transfer.context);
}

void Scheduler::release(ContextId id) {
  job_.held.answer(id, turns_.may_run(id));
  ContextTable::Record& context = job_.contexts[id];
  if (context.state == RankState::finished) {
    if (!job_.transfers.of(id).empty()) return;
    context.memory.reset();
    retired_.push_back(id);
  } else if (context.state != RankState::halted) {
    const RankState state = job_.held.has_free_thread(id) ? RankState::running : RankState::held;
    if (state != context.state) job_.contexts.set_state(id, state);
  }
}

void Scheduler::release_after_request(ContextId id) {
  turns_.end_turn_if_over(id);
  release(id);
  if (turns_.is_turn_free() && !job_.is_over()) pass_turn();
  // Not before now, since the fabric may still have been reading one of their requests.
  for (const ContextId context : retired_) job_.transfers.retire(context);
  retired_.clear();
}

void Scheduler::lend_turn() {
  if (!turn() || !pass_turn()) return;
  job_.report.notices.insert(
      "a rank slept or waited outside NCCL, so the next one ran beside it: this order may not "
      "repeat");
}

bool Scheduler::pass_turn() {
  const std::optional<ContextId> next = turns_.pass_turn();
  if (next) release(*next);
  return next.has_value();
}

}  // namespace manyrank::sim
