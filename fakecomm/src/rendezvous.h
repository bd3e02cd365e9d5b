#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "clique.h"
#include "manyrank/sim/engine.h"
#include "shared_keys.h"

namespace manyrank::fakecomm {

// Communicators that some members have asked for and others have not.
class Rendezvous {
 public:
  struct Formed {
    Clique clique;
    std::vector<sim::TransferId> transfers;  // of the members that are present
  };

  // Returns the communicator if this was its last member. Reports members that disagree.
  std::optional<Formed> arrive(sim::Engine& engine, sim::TransferId transfer,
                               const sim::Submit& request, Open open);
  void leave(sim::TransferId transfer);
  // The member has ended a communicator that was formed here.
  void forget(sim::ContextId context, sim::LaneId lane) { shared_keys_.forget(context, lane); }
  [[nodiscard]] std::optional<sim::StuckCall> explain(const sim::Engine& engine,
                                                      sim::TransferId transfer) const;

 private:
  struct Arrival {
    sim::TransferId transfer;
    sim::LaneId lane{};
    sim::SiteId site{};
    int job_rank = 0;
    Open open;
  };
  using Arrivals = std::map<int, Arrival>;  // by rank

  static std::optional<sim::Finding> check_claim(const sim::Engine& engine, const Arrivals& present,
                                                 const Arrival& newcomer);
  static std::optional<sim::Finding> check_devices(const sim::Engine& engine, const Arrivals& all);

  std::map<std::string, Arrivals> forming_;
  std::map<sim::TransferId, std::pair<std::string, int>> claims_;  // id and rank
  SharedKeys shared_keys_;
};

}  // namespace manyrank::fakecomm
