#include "absent_ranks.h"

#include <fmt/format.h>

#include <algorithm>

#include "manyrank/sim/explanation.h"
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
  if (known_.emplace(member.job_rank, peer).second) {
    missed_.push_back({member.job_rank, peer, is_p2p(call.op) ? clique.group : std::vector<int>()});
  }
  ends_job_ = engine.controls().may_add_ranks;
  if (!ends_job_) return false;
  engine.report(sim::Remark{
      sim::FindingKind::nothing_checked,
      " needs a rank that does not run",
      {{member.job_rank, engine.site(member.context, call.site), describe(clique, call)}},
      "Add that rank with --run-ranks.",
      " need ranks that do not run"});
  return true;
}

void MissedRanks::add_to(sim::Report& report) const {
  if (missed_.empty()) return;
  report.missed_ranks = missed_;
  if (ends_job_) return;
  std::vector<int> peers(missed_.size());
  std::ranges::transform(missed_, peers.begin(), &sim::MissedRank::peer);
  report.notices.insert(
      fmt::format("dry run: sends, receives or broadcasts needed {}, which did not run and gave no "
                  "real values. "
                  "If a pipeline stage is among them, it was not checked: add it with --run-ranks",
                  sim::name_ranks(peers)));
}

}  // namespace manyrank::fakecomm
