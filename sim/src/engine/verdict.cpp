#include "engine/verdict.h"

#include <algorithm>

#include "checks/deadlock.h"

namespace manyrank::sim {

void Verdict::decide() {
  PendingFindings& pending = findings_.current();
  if (!pending.has_errors()) return;
  checks_.publish(event::Deciding{});
  pending.blame_bad_ends();
  std::vector<Finding> findings = pending.verdict();
  checks_.publish(event::Explaining{findings.front()});
  const FindingKind kind = findings.front().kind;
  const bool may_follow_from_fault = kind == FindingKind::deadlock || kind == FindingKind::stall ||
                                     kind == FindingKind::rank_failed;
  const WorldId world = job_.worlds.current();
  const Remark* const fault = job_.recovery.first_fault(world);
  if (fault != nullptr && may_follow_from_fault && !job_.worlds[world].has_ended) {
    findings.insert(findings.begin(), PendingFindings::finding_of(*fault));
  }
  checks_.publish(event::Decided{findings});
  end_with(std::move(findings));
}

void Verdict::decide_with(std::optional<Finding> finding) {
  if (finding) findings_.current().add_error(std::move(*finding));
  decide();
}

void Verdict::end_with(std::vector<Finding> findings) {
  if (job_.worlds.current() == Worlds::kCommand) return end_job_with(std::move(findings));
  if (job_.has_verdict()) return;
  Worlds::World& world = job_.worlds[job_.worlds.current()];
  world.verdict = std::move(findings);
  findings_.current().close();
  std::vector<ContextId> members(world.members.begin(), world.members.end());
  std::ranges::stable_sort(members, {}, [&](ContextId id) { return job_.contexts[id].rank; });
  for (const ContextId id : members) {
    if (const auto& test = job_.contexts[id].test) world.test.add(*test, world.verdict.back().kind);
    scheduler_.release(id);
  }
  if (members.empty() && world.last_test)
    world.test.add(*world.last_test, world.verdict.back().kind);
}

void Verdict::end_job_with(std::vector<Finding> findings) {
  if (job_.is_over()) return;
  job_.report.findings = std::move(findings);
  for (const WorldId world : job_.worlds.ids()) findings_[world].close();
  for (const ContextId id : job_.contexts.ids()) scheduler_.release(id);
}

void Verdict::look_for_deadlock(bool trust_bystanders) {
  if (job_.has_verdict() || findings_.current().has_errors()) return decide();
  // A launcher gets time to end the survivors of a fault, and to start them again.
  if (trust_bystanders && job_.contexts.admits_newcomers() &&
      job_.recovery.first_fault(job_.worlds.current()) != nullptr) {
    return;
  }
  decide_with(find_deadlock(job_, {.bystanders_act = trust_bystanders}));
}

void Verdict::look_for_deadlock_beside(const std::set<ContextId>& active) {
  if (job_.has_verdict() || findings_.current().has_errors()) return;
  decide_with(find_deadlock(job_, {.active = &active}));
}

// An idle world is to blame only if no other is, and the command only if no world is left.
bool Verdict::declare_stall(double seconds, bool even_if_idle) {
  for (const bool takes_idle : {false, true}) {
    bool has_stalled = false;
    for (const WorldId world : job_.worlds.open()) {
      job_.worlds.work_for(world);
      if (job_.has_verdict()) {
        has_stalled |= takes_idle && !std::exchange(job_.worlds[world].is_overdue, true);
        continue;
      }
      const bool may_idle =
          job_.contexts.has_running_ranks(world) || (world == Worlds::kCommand && !has_stalled);
      decide_with(describe_stall(job_, seconds, takes_idle && may_idle));
      has_stalled |= job_.has_verdict();
    }
    if (has_stalled || !even_if_idle) return has_stalled;
  }
  return false;
}

void Verdict::end_world(WorldId world) {
  job_.worlds.work_for(world);
  look_for_deadlock(/*trust_bystanders=*/false);
  job_.worlds[world].has_ended = true;
  judge_bad_ends();
  checks_.publish(event::WorldEnded{});
  if (auto unused = job_.recovery.unused_fault(); unused && world == Worlds::kCommand) {
    findings_.current().add_error(std::move(*unused));
  }
  decide();
}

// Nobody else sees the status of a rank that the host has started. A test judges its own ranks.
void Verdict::judge_bad_ends() {
  std::optional<Finding> first = findings_.current().first_bad_end();
  if (!first || job_.has_verdict()) return;
  if (job_.worlds.current() == Worlds::kCommand) {
    Report so_far;
    findings_.add_to(so_far);
    if (so_far.findings.empty()) findings_.current().blame_bad_ends();
    return;
  }
  const Worlds::World& world = job_.worlds[job_.worlds.current()];
  first->world = world.number;
  if (std::ranges::none_of(world.members,
                           [&](ContextId id) { return job_.contexts[id].test.has_value(); })) {
    job_.report.harmless_exits.push_back(*first);
  }
}

void Verdict::conclude() {
  for (const WorldId world : job_.worlds.open()) end_world(world);
  for (const ContextId id : job_.contexts.ids()) {
    const ContextTable::Record& context = job_.contexts[id];
    if (context.rank >= 0 && context.state != RankState::finished &&
        !job_.recovery.is_excused(id)) {
      job_.report.unfinished_ranks.insert(context.rank);
    }
  }
}

}  // namespace manyrank::sim
