#include "engine/held_threads.h"

#include <algorithm>

namespace manyrank::sim {

void HeldThreads::withdraw(ContextId id, WaitId wait, Hold why) {
  for (Await& held : own_[id].waits) {
    if (held.id == wait) held = {wait, {}, why};
  }
}

bool HeldThreads::is_over(ContextId id, const Await& wait) const {
  if (wait.hold == Hold::verdict) return contexts_[id].state != RankState::halted;
  if (wait.hold == Hold::watchful && transfers_.waits_for_broken(id, wait.tickets)) return true;
  const TransferGraph::Nodes& unfinished = transfers_.of(id);
  return std::ranges::none_of(wait.tickets,
                              [&](Ticket ticket) { return unfinished.contains(ticket); });
}

void HeldThreads::answer(ContextId id, bool may_run) {
  OfContext& own = own_[id];
  if (own.waits.empty()) return;
  const Finding* const verdict = worlds_.verdict_for(id);
  const bool has_verdict = verdict != nullptr;
  for (std::size_t index = 0; index < own.waits.size();) {
    const Await& wait = own.waits[index];
    const bool over = is_over(id, wait);
    if (!has_verdict && !(over && (may_run || wait.hold == Hold::withdrawn))) {
      ++index;
      continue;
    }
    auto& [addressee, reply] = replies_.add();
    addressee = id;
    reply.id = wait.id;
    reply.finished.clear();
    reply.finished.swap(transfers_.completions(id));
    reply.broken.assign(transfers_.broken(id).begin(), transfers_.broken(id).end());
    reply.struck = std::exchange(own.fault_fired, false);
    reply.timed_out = wait.hold == Hold::timed_out;
    reply.abort_reason.clear();
    // After a finding a rank still gets what was done before it, however late it asks.
    if (has_verdict && wait.hold != Hold::withdrawn && (!over || wait.tickets.empty())) {
      reply.abort_reason = to_text(*verdict);
    }
    own.waits.remove(index);
  }
}

void HeldThreads::deliver_replies(const std::function<void(ContextId, Reply&)>& deliver) {
  for (auto& [id, reply] : replies_) deliver(id, reply);
  replies_.clear();
}

}  // namespace manyrank::sim
