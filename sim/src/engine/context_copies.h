#pragma once

#include <map>

#include "engine/job_state.h"

namespace manyrank::sim {

// Serves Engine::context(), which shows in one struct what the engine keeps in several parts. Until
// a program asks for a context, this costs nothing.
class ContextCopies {
 public:
  explicit ContextCopies(JobState& job) : job_(job) {}

  // The reference stays valid, and shows the state as of the last update().
  const ContextState& of(ContextId id) {
    update();
    if (!copies_.contains(id)) copies_.emplace(id, copy_of(id));
    return copies_.at(id);
  }

  void note_change() { is_stale_ = true; }
  void update() {
    if (!std::exchange(is_stale_, false)) return;
    for (auto& [id, copy] : copies_) copy = copy_of(id);
  }

 private:
  ContextState copy_of(ContextId id) {
    const ContextTable::Record& record = job_.contexts[id];
    ContextState copy{.rank = record.rank,
                      .seated = job_.contexts.is_launched(id),
                      .finished = record.state == RankState::finished,
                      .running = job_.contexts.is_running_rank(id),
                      .threads = record.threads,
                      .memory = record.memory,
                      .sites = record.sites,
                      .transfers = {job_.transfers.of(id).begin(), job_.transfers.of(id).end()},
                      .waits = {job_.held.of(id).begin(), job_.held.of(id).end()},
                      .news = job_.transfers.completions(id),
                      .checked_calls = record.checked_calls,
                      .last_site = record.last_site,
                      .halted = record.state == RankState::halted,
                      .attempt = job_.recovery.attempt_of(id),
                      .excused = job_.recovery.is_excused(id),
                      .struck = job_.held.has_fault_fired(id),
                      .broken = job_.transfers.broken(id)};
    for (const auto& [ticket, transfer] : copy.transfers) {
      for (const LaneId lane : transfer.request.lanes) copy.lane_tails[lane] = ticket;
    }
    return copy;
  }

  JobState& job_;
  std::map<ContextId, ContextState> copies_;
  bool is_stale_ = false;
};

}  // namespace manyrank::sim
