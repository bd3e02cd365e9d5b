#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "clique.h"
#include "link.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// The members that are connecting. NCCL does that on the CPU, before it queues the calls.
//
// A link takes two handshakes (ncclTransportP2pSetup). Each end first offers it. Once all links of
// a member's group of calls have been offered by their other ends too, the member confirms them,
// and it goes on when the other ends have confirmed theirs.
//
// A ring ends with an all-gather between the CPUs (ncclTransportRingConnect), so it needs every
// member. A tree needs only a member's neighbours, and which those are depends on the hardware.
class Connector {
 public:
  void begin(sim::Engine& engine, sim::TransferId transfer, const Endpoint& endpoint,
             const sim::Submit& submit, Connect request);
  // Call when a member has failed or left. NCCL may then return an error, so nobody waits for it.
  void advance(sim::Engine& engine, Clique& clique);
  void cancel(sim::TransferId transfer) { attempts_.erase(transfer); }

  [[nodiscard]] std::vector<sim::StuckCall> explain(const sim::Engine& engine,
                                                    sim::TransferId transfer) const;
  // By rank, the clique's next collective on each member that is still connecting for it.
  [[nodiscard]] std::map<int, const Call*> held_collectives(const Clique& clique) const;

 private:
  enum class Partners : std::uint8_t { none, any, all };

  struct Attempt {
    Endpoint endpoint;
    sim::SiteId site{};
    Connect request;
    std::vector<Link> links;             // the new ones
    Partners partners = Partners::none;  // that its ring or tree needs
    // So many of the first links are known to be in these states at their other ends.
    std::size_t offered = 0;
    std::size_t confirmed = 0;

    [[nodiscard]] LinkState state_at_peer(Link link) const;
    [[nodiscard]] bool has_partners() const;
    // The members that one of its calls waits for.
    [[nodiscard]] std::vector<sim::Need> needs_of(const Call& call) const;
  };

  static Partners partners_for(const Clique& clique, const Call& call);
  // What to do about the stuck calls. Empty if connecting is not to blame.
  [[nodiscard]] std::string_view hint_for(const sim::Engine& engine, sim::TransferId transfer,
                                          const std::vector<sim::StuckCall>& calls) const;
  void order_cpus(sim::Engine& engine, sim::TransferId transfer, const Attempt& attempt) const;

  std::map<sim::TransferId, Attempt> attempts_;
};

}  // namespace manyrank::fakecomm
