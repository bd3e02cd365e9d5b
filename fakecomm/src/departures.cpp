#include "departures.h"

#include "open_waits.h"

namespace manyrank::fakecomm {

std::vector<sim::Need> Departures::needs_of(const sim::Engine& engine, const Endpoint& endpoint) {
  const Clique& clique = *endpoint.clique;
  const Member& member = endpoint.member();
  const bool joins_proxy = member.has_left && clique.nodes > 1 && clique.profile.uses_pxn;
  const bool has_barrier = clique.profile.version >= 23200;
  if (!(joins_proxy || has_barrier) || clique.revoked || clique.has_failed_member) return {};
  std::vector<sim::Need> needs;
  for (const Member& other : clique.members) {
    if (&other == &member || other.node != member.node || other.has_left) continue;
    if (other.context == member.context) return {};
    if (!other.is_finalized && !has_finished(engine, other.context)) {
      needs.push_back({other.job_rank, other.context});
    }
  }
  return needs;
}

void Departures::add(sim::Engine& engine, sim::TransferId transfer, const Endpoint& endpoint,
                     sim::SiteId site) {
  std::vector<sim::Need> needs = needs_of(engine, endpoint);
  if (needs.empty()) return engine.finish(transfer);
  waits_[transfer] = {endpoint, site, std::move(needs)};
}

void Departures::advance(sim::Engine& engine, const Clique& clique) {
  for (auto next = waits_.begin(); next != waits_.end();) {
    auto& [transfer, wait] = *next;
    if (wait.endpoint.clique.get() == &clique) wait.needs = needs_of(engine, wait.endpoint);
    if (wait.needs.empty()) {
      engine.finish(transfer);
      next = waits_.erase(next);
    } else {
      ++next;
    }
  }
}

// With `may_raise`, the engine ends the wait when one of its needs exits.
std::optional<sim::StuckCall> Departures::explain(sim::TransferId transfer) const {
  const auto found = waits_.find(transfer);
  if (found == waits_.end()) return std::nullopt;
  const auto& [endpoint, site, needs] = found->second;
  const std::string verb = endpoint.member().has_left ? "destroying" : "finalizing";
  return sim::StuckCall{.what = verb + " the communicator" + endpoint.clique->where() +
                                ", which the ranks of a node must do together,",
                        .site = site,
                        .needs = needs,
                        .rank = endpoint.member().job_rank,
                        .may_raise = true};
}

}  // namespace manyrank::fakecomm
