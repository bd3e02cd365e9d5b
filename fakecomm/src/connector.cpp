#include "connector.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "manyrank/sim/wire.h"
#include "mismatch.h"
#include "open_waits.h"

namespace manyrank::fakecomm {
namespace {

// A finding shows only the first few calls of each rank.
constexpr std::ptrdiff_t kCallsBeforeHint = 3;

constexpr std::string_view kThreadHint =
    "is connecting, which holds the thread: if it drives several devices, put their calls between "
    "ncclGroupStart and ncclGroupEnd";
constexpr std::string_view kRingHint =
    "is connecting the communicator, which holds the CPU: make its first collective, such as a "
    "barrier, at the same point on all ranks";
constexpr std::string_view kLinkHint =
    "is connecting to a peer, which holds the CPU: make the first send and its receive at the same "
    "point on both ranks";
constexpr std::string_view kBatchHint =
    "is connecting to a peer, which holds the CPU until that peer's whole batch has connected: "
    "batch the first sends and receives alike on both ranks";

bool is_gone(const Member& member) { return member.failed || member.has_left; }

}  // namespace

LinkState Connector::Attempt::state_at_peer(Link link) const {
  const Member& peer = endpoint.clique->members[link.peer];
  if (peer.is_absent || is_gone(peer) || endpoint.member().failed) return LinkState::confirmed;
  return peer.links.empty() ? LinkState::unused
                            : peer.links[Link{endpoint.rank, !link.sends}.index()];
}

bool Connector::Attempt::has_partners() const {
  const Clique& clique = *endpoint.clique;
  if (partners == Partners::none || clique.has_failed_member || clique.has_lost_member) return true;
  if (partners == Partners::all) return clique.in_ring_or_tree >= clique.present();
  return clique.in_ring_or_tree + clique.absent >= 2;
}

// Only an all-reduce has a tree. Within one node NCCL's tuning prefers the ring, or NVLS, whose
// setup is a barrier too. Between nodes it takes the tree for small calls.
Connector::Partners Connector::partners_for(const Clique& clique, const Call& call) {
  const Profile& profile = clique.profile;
  if (!uses_ring_or_tree(call.op) || !profile.connects_at_first_use) return Partners::none;
  if (call.op != Op::all_reduce && call.op != Op::barrier) return Partners::all;
  const bool is_tuned_for_one_node = profile.algorithms.empty() && clique.nodes == 1;
  return is_tuned_for_one_node || profile.has_only_the_ring(Op::all_reduce) ? Partners::all
                                                                            : Partners::any;
}

void Connector::begin(sim::Engine& engine, sim::TransferId transfer, const Endpoint& endpoint,
                      const sim::Submit& submit, Connect request) {
  Clique& clique = *endpoint.clique;
  Member& member = endpoint.member();
  member.connecting_lane = submit.lanes.at(0);
  Attempt& attempt = attempts_[transfer] = {endpoint, submit.site, std::move(request)};
  for (const Call& call : attempt.request.calls) {
    if (!member.is_in_ring_or_tree) {
      attempt.partners = std::max(attempt.partners, partners_for(clique, call));
    }
    for_each_link(call, endpoint.rank, clique.size(), [&](Link link) {
      member.links.resize(2 * clique.members.size());
      if (member.links[link.index()] != LinkState::unused) return;
      member.links[link.index()] = LinkState::offered;
      attempt.links.push_back(link);
    });
  }
  if (attempt.partners != Partners::none) {
    member.is_in_ring_or_tree = true;
    ++clique.in_ring_or_tree;
  }
  if (attempt.links.empty() && !attempt.has_partners()) return;
  order_cpus(engine, transfer, attempt);
  advance(engine, clique);
}

// What a CPU has done before it connects comes before what its peers do afterwards.
void Connector::order_cpus(sim::Engine& engine, sim::TransferId transfer,
                           const Attempt& attempt) const {
  const Clique& clique = *attempt.endpoint.clique;
  std::map<int, sim::TransferId> by_rank;
  std::vector<sim::TransferId> ring;
  for (const auto& [other, its] : attempts_) {
    if (its.endpoint.clique.get() != &clique) continue;
    by_rank[its.endpoint.rank] = other;
    if (its.partners == Partners::all) ring.push_back(other);
  }
  if (std::ssize(ring) == clique.present()) engine.met(ring);
  for (const Link link : attempt.links) {
    if (attempt.state_at_peer(link) == LinkState::offered && by_rank.contains(link.peer)) {
      engine.met(std::array{transfer, by_rank.at(link.peer)});
    }
  }
}

void Connector::advance(sim::Engine& engine, Clique& clique) {
  const auto has_all = [](const Attempt& attempt, std::size_t& known, LinkState state) {
    while (known < attempt.links.size() && attempt.state_at_peer(attempt.links[known]) >= state)
      ++known;
    return known == attempt.links.size();
  };
  for (Attempt& attempt : attempts_ | std::views::values) {
    if (attempt.endpoint.clique.get() != &clique || attempt.offered == attempt.links.size() ||
        !has_all(attempt, attempt.offered, LinkState::offered)) {
      continue;
    }
    for (const Link link : attempt.links) {
      attempt.endpoint.member().links[link.index()] = LinkState::confirmed;
    }
  }
  for (auto next = attempts_.begin(); next != attempts_.end();) {
    auto& [transfer, attempt] = *next;
    if (attempt.endpoint.clique.get() == &clique && attempt.has_partners() &&
        has_all(attempt, attempt.confirmed, LinkState::confirmed)) {
      engine.finish(transfer,
                    attempt.request.holds_thread ? sim::wire::encode(true) : sim::Bytes());
      next = attempts_.erase(next);
    } else {
      ++next;
    }
  }
}

// A member that still lacks offers needs no confirmations yet, or two such would seem to wait for
// each other.
std::vector<sim::Need> Connector::Attempt::needs_of(const Call& call) const {
  const Clique& clique = *endpoint.clique;
  std::vector<sim::Need> needs;
  if (uses_ring_or_tree(call.op) && !has_partners()) {
    for (const Member& other : clique.members) {
      if (!other.is_in_ring_or_tree && !other.is_absent)
        needs.push_back({other.job_rank, other.context});
    }
  }
  for_each_link(call, endpoint.rank, clique.size(), [&](Link link) {
    const Member& other = clique.members[link.peer];
    if (state_at_peer(link) == LinkState::unused) {
      needs.push_back({other.job_rank, other.context});
    } else if (state_at_peer(link) == LinkState::offered && offered == links.size()) {
      needs.push_back({other.job_rank, other.context, other.connecting_lane});
    }
  });
  return needs;
}

std::vector<sim::StuckCall> Connector::explain(const sim::Engine& engine,
                                               sim::TransferId transfer) const {
  const auto found = attempts_.find(transfer);
  if (found == attempts_.end()) return {};
  const Attempt& attempt = found->second;
  const Clique& clique = *attempt.endpoint.clique;
  const int rank = attempt.endpoint.member().job_rank;

  std::vector<sim::StuckCall> calls;
  for (const Call& call : attempt.request.calls) {
    std::vector<sim::Need> needs = attempt.needs_of(call);
    if (needs.empty()) continue;
    calls.push_back({describe(clique, call) + clique.where(), call.site, std::move(needs), rank,
                     uses_ring_or_tree(call.op) && attempt.partners == Partners::any});
  }
  if (const std::string_view hint = hint_for(engine, transfer, calls); !hint.empty()) {
    calls.insert(calls.begin() + std::min(std::ssize(calls), kCallsBeforeHint),
                 {std::string(hint), attempt.site, {}, rank});
  }
  return calls;
}

std::string_view Connector::hint_for(const sim::Engine& engine, sim::TransferId transfer,
                                     const std::vector<sim::StuckCall>& calls) const {
  const Attempt& attempt = attempts_.at(transfer);
  if (!attempt.request.holds_thread) return {};
  bool needs_own_context = false;
  for (const sim::StuckCall& call : calls) {
    for (const sim::Need& need : call.needs) {
      if (has_finished(engine, need.context.value())) return {};
      needs_own_context |= need.context == transfer.context;
    }
  }
  if (needs_own_context) {
    const auto is_sibling = [&](const auto& entry) {
      return entry.first.context == transfer.context && entry.first != transfer;
    };
    // With a sibling, the calls are grouped already, and one is missing.
    return std::ranges::any_of(attempts_, is_sibling) ? std::string_view() : kThreadHint;
  }
  if (!attempt.has_partners()) return kRingHint;
  return attempt.offered < attempt.links.size() ? kLinkHint : kBatchHint;
}

std::map<int, const Call*> Connector::held_collectives(const Clique& clique) const {
  std::map<int, const Call*> held;
  for (const Attempt& attempt : attempts_ | std::views::values) {
    if (attempt.endpoint.clique.get() != &clique ||
        attempt.request.collectives_before != clique.collectives_done) {
      continue;
    }
    const auto first = std::ranges::find_if_not(attempt.request.calls, is_p2p, &Call::op);
    if (first != attempt.request.calls.end()) held[attempt.endpoint.rank] = &*first;
  }
  return held;
}

}  // namespace manyrank::fakecomm
