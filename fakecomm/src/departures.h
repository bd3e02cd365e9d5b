#pragma once

#include <map>
#include <optional>
#include <vector>

#include "clique.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// The members that are held while they destroy or finalize a communicator.
//
// NCCL's destroy joins the member's proxy thread, which runs until all of its clients have hung up.
// Between nodes, the other processes of a node are such clients, since they send through each
// other's network cards (PXN). Within a node, so are the peers that have connected to the member,
// since they got its buffers from there. Which those are depends on the machine, so any one will
// do. Of several members in one process, only the last to leave waits.
//
// From 2.32 on, finalizing also ends in a barrier of the node's members, on any machine. A destroy
// finalizes unless that has been done.
class Departures {
 public:
  // The members that this one, which has left or finalized, still waits for.
  static std::vector<sim::Need> needs_of(const sim::Engine& engine, const Endpoint& endpoint);

  void add(sim::Engine& engine, sim::TransferId transfer, const Endpoint& endpoint,
           sim::SiteId site);
  // Call when a member has hung up or failed.
  void advance(sim::Engine& engine, const Clique& clique);
  void cancel(sim::TransferId transfer) { waits_.erase(transfer); }
  [[nodiscard]] std::optional<sim::StuckCall> explain(sim::TransferId transfer) const;

 private:
  struct Wait {
    Endpoint endpoint;
    sim::SiteId site{};
    std::vector<sim::Need> needs;
  };

  std::map<sim::TransferId, Wait> waits_;
};

}  // namespace manyrank::fakecomm
