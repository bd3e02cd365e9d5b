#pragma once

// In a dry run of a large job only some ranks run. The network answers for the others: such a
// member is taken to make the calls of the nearest one that runs, with the same values.

#include <set>
#include <vector>

#include "clique.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// Gives each absent member of a new clique its model, and counts them.
void choose_models(Clique& clique);

// Notes the calls for which a model is not enough.
class MissedRanks {
 public:
  // True if the call must stay unfinished, as when the job is to start again with more ranks.
  bool stops_at(sim::Engine& engine, const Endpoint& endpoint, const Call& call);
  void add_to(sim::Report& report) const { report.missed_ranks = missed_; }

 private:
  std::set<std::pair<int, int>> known_;  // ranks and their peers
  std::vector<sim::MissedRank> missed_;
};

}  // namespace manyrank::fakecomm
