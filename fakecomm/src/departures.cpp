#include "departures.h"

#include "link.h"
#include "open_waits.h"

namespace manyrank::fakecomm {
namespace {

// Which of the other members of its node a member waits for.
enum class Awaited : std::uint8_t { none, any, all };

bool has_connected_within_node(const Clique& clique, const Member& member) {
  if (clique.in_ring_or_tree == clique.present()) return true;
  for (int peer = 0; !member.links.empty() && peer < clique.size(); ++peer) {
    for (const bool sends : {false, true}) {
      if (clique.members[peer].node == member.node &&
          member.links[Link{peer, sends}.index()] == LinkState::confirmed) {
        return true;
      }
    }
  }
  return false;
}

Awaited awaited_by(const Endpoint& endpoint) {
  const Clique& clique = *endpoint.clique;
  const Member& member = endpoint.member();
  if (clique.revoked || clique.has_failed_member) return Awaited::none;
  if (clique.profile.version >= 23200) return Awaited::all;
  if (!member.has_left) return Awaited::none;
  if (clique.nodes > 1 && clique.profile.uses_pxn) return Awaited::all;
  return clique.profile.connects_at_first_use && has_connected_within_node(clique, member)
             ? Awaited::any
             : Awaited::none;
}

}  // namespace

std::vector<sim::Need> Departures::needs_of(const sim::Engine& engine, const Endpoint& endpoint) {
  const Awaited awaited = awaited_by(endpoint);
  if (awaited == Awaited::none) return {};
  const Member& member = endpoint.member();
  std::vector<sim::Need> needs;
  for (const Member& other : endpoint.clique->members) {
    if (&other == &member || other.node != member.node) continue;
    if (!other.is_absent && other.context == member.context && !other.has_left) return {};
    if (!other.is_absent && !other.has_left && !other.is_finalized &&
        !has_finished(engine, other.context)) {
      needs.push_back({other.job_rank, other.context});
    } else if (awaited == Awaited::any) {
      return {};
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
                        .needs_any = awaited_by(endpoint) == Awaited::any,
                        .may_raise = true};
}

}  // namespace manyrank::fakecomm
