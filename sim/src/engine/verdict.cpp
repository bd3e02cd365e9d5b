#include "engine/verdict.h"

#include "checks/deadlock.h"

namespace manyrank::sim {

void Verdict::decide() {
  if (!findings_.has_errors()) return;
  checks_.publish(event::Deciding{});
  std::vector<Finding> findings = findings_.verdict();
  checks_.publish(event::Explaining{findings.front()});
  const FindingKind kind = findings.front().kind;
  const bool may_follow_from_fault = kind == FindingKind::deadlock || kind == FindingKind::stall ||
                                     kind == FindingKind::rank_failed;
  const std::optional<Remark>& fault = job_.recovery.first_fault();
  if (fault && may_follow_from_fault && !is_concluded_) {
    findings.insert(findings.begin(), PendingFindings::finding_of(*fault));
  }
  end_with(std::move(findings));
}

void Verdict::decide_with(std::optional<Finding> finding) {
  if (finding) findings_.add_error(std::move(*finding));
  decide();
}

void Verdict::end_with(std::vector<Finding> findings) {
  if (job_.has_verdict()) return;
  job_.report.findings = std::move(findings);
  findings_.close();
  for (const ContextId id : job_.contexts.ids()) scheduler_.release(id);
}

void Verdict::look_for_deadlock(bool trust_bystanders) {
  if (job_.has_verdict() || findings_.has_errors()) return decide();
  // A launcher gets time to end the survivors of a fault, and to start them again.
  if (trust_bystanders && job_.contexts.admits_newcomers() && job_.recovery.first_fault()) return;
  decide_with(find_deadlock(job_, {.bystanders_act = trust_bystanders}));
}

void Verdict::look_for_deadlock_beside(const std::set<ContextId>& active) {
  if (job_.has_verdict() || findings_.has_errors()) return;
  decide_with(find_deadlock(job_, {.active = &active}));
}

void Verdict::declare_stall(double seconds, bool even_if_idle) {
  if (!job_.has_verdict()) decide_with(describe_stall(job_, seconds, even_if_idle));
}

void Verdict::conclude() {
  look_for_deadlock(/*trust_bystanders=*/false);
  is_concluded_ = true;
  for (const ContextId id : job_.contexts.ids()) {
    const ContextTable::Record& context = job_.contexts[id];
    if (context.rank >= 0 && context.state != RankState::finished &&
        !job_.recovery.is_excused(id)) {
      job_.report.unfinished_ranks.insert(context.rank);
    }
  }
  checks_.publish(event::JobEnded{});
  if (auto unused = job_.recovery.unused_fault()) findings_.add_error(std::move(*unused));
  decide();
}

}  // namespace manyrank::sim
