#include "absent_ranks.h"

#include "mismatch.h"

namespace manyrank::fakecomm {

void choose_models(Clique& clique) {
  int model = clique.first_present();
  for (int rank = 0; rank < clique.size(); ++rank) {
    Member& member = clique.members[rank];
    if (!member.is_absent) model = rank;
    member.model = model;
    member.node = clique.members[model].node;
    clique.absent += member.is_absent ? 1 : 0;
  }
}

// A send's peer may be another stage of a pipeline, which runs other code. A root has the only
// values that count, but a large tensor has none anyway.
bool MissedRanks::stops_at(sim::Engine& engine, const Endpoint& endpoint, const Call& call) {
  const Clique& clique = *endpoint.clique;
  const bool takes_from_root =
      (call.op == Op::broadcast || call.op == Op::scatter) && call.has_values && call.label.empty();
  if (!(is_p2p(call.op) || takes_from_root) || !clique.members[call.peer].is_absent) return false;
  const Member& member = endpoint.member();
  const int peer = clique.members[call.peer].job_rank;
  if (!known_.emplace(member.job_rank, peer).second && !engine.controls().may_add_ranks)
    return false;
  missed_.push_back({member.job_rank, peer, is_p2p(call.op) ? clique.group : std::vector<int>()});
  sim::Remark remark{
      sim::FindingKind::nothing_checked,
      " needs a rank that does not run",
      {{member.job_rank, engine.site(member.context, call.site), describe(clique, call)}},
      "That rank's code was not checked, and what it sends reads as 1. Add it with --run-ranks.",
      " need ranks that do not run"};
  if (!engine.controls().may_add_ranks)
    return engine.weigh(std::move(remark), sim::Severity::warning);
  engine.report(std::move(remark));
  return true;
}

}  // namespace manyrank::fakecomm
