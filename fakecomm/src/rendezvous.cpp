#include "rendezvous.h"

#include <fmt/format.h>

#include "manyrank/sim/explanation.h"

namespace manyrank::fakecomm {
namespace {

// Members may differ in how they connect, and in their limits of CTAs, which NCCL does not compare.
bool have_one_order(const Open& first, const Open& second) {
  Profile one = first.invitation.profile;
  const Profile& other = second.invitation.profile;
  if (first.channel_variables == second.channel_variables) one.channels = other.channels;
  one.connects_at_first_use = other.connects_at_first_use;
  one.uses_pxn = other.uses_pxn;
  return one == other;
}

int world_rank(const Invitation& invitation, int rank) {
  return invitation.members.empty() ? rank : invitation.members[rank];
}

// A C program does not say who the members are, which is clear only if they are all ranks.
bool is_absent(const sim::Engine& engine, const Invitation& invitation, int rank) {
  if (invitation.members.empty() && invitation.size != engine.report().ranks) return false;
  return rank != invitation.rank && !engine.controls().runs(world_rank(invitation, rank));
}

int count_present(const sim::Engine& engine, const Invitation& invitation) {
  if (engine.controls().running_ranks.empty()) return invitation.size;
  int count = 0;
  for (int rank = 0; rank < invitation.size; ++rank)
    count += is_absent(engine, invitation, rank) ? 0 : 1;
  return count;
}

}  // namespace

std::optional<Rendezvous::Formed> Rendezvous::arrive(sim::Engine& engine, sim::TransferId transfer,
                                                     const sim::Submit& request, Open open) {
  const Invitation invitation = open.invitation;
  const int known_rank =
      invitation.job_rank >= 0 ? invitation.job_rank : engine.rank_of(transfer.context);
  Arrival arrival{transfer, request.lanes.at(0), request.site,
                  known_rank >= 0 ? known_rank : invitation.rank, std::move(open)};
  Arrivals& arrivals = forming_[invitation.id];
  std::optional<sim::Finding> finding = check_claim(engine, arrivals, arrival);
  if (!finding) {
    arrivals.emplace(invitation.rank, std::move(arrival));
    claims_[transfer] = {invitation.id, invitation.rank};
    if (std::ssize(arrivals) < count_present(engine, invitation)) return std::nullopt;
    finding = check_devices(engine, arrivals);
  }
  if (finding) {
    engine.report(*finding);
    return std::nullopt;
  }

  std::vector<SharedKeys::Member> readers;
  for (const auto& [rank, member] : arrivals) {
    readers.push_back({member.transfer.context, member.lane, member.job_rank, member.site});
  }
  if (!shared_keys_.admit(engine, invitation.id, std::move(readers))) return std::nullopt;

  const Invitation& first = arrivals.begin()->second.open.invitation;
  Formed formed{.clique = {.name = first.name, .profile = first.profile, .group = first.group}};
  for (int rank = 0; rank < invitation.size; ++rank) {
    if (!arrivals.contains(rank)) {
      formed.clique.members.push_back(Member::absent(world_rank(invitation, rank)));
      continue;
    }
    const Arrival& member = arrivals.at(rank);
    formed.clique.members.push_back({member.transfer.context, member.lane, member.job_rank,
                                     member.open.node, member.open.device});
    formed.clique.profile.connects_at_first_use &=
        member.open.invitation.profile.connects_at_first_use;
    formed.clique.profile.uses_pxn &= member.open.invitation.profile.uses_pxn;
    formed.transfers.push_back(member.transfer);
    claims_.erase(member.transfer);
  }
  forming_.erase(invitation.id);
  return formed;
}

void Rendezvous::leave(sim::TransferId transfer) {
  const auto claim = claims_.extract(transfer);
  if (claim.empty()) return;
  const auto& [id, rank] = claim.mapped();
  forming_.at(id).erase(rank);
  if (forming_.at(id).empty()) forming_.erase(id);
}

std::optional<sim::StuckCall> Rendezvous::explain(const sim::Engine& engine,
                                                  sim::TransferId transfer) const {
  const auto claim = claims_.find(transfer);
  if (claim == claims_.end()) return std::nullopt;
  const Arrivals& arrivals = forming_.at(claim->second.first);
  const Arrival& own = arrivals.at(claim->second.second);
  const Invitation& invitation = own.open.invitation;

  sim::StuckCall call{invitation.purpose.empty() ? "creating a communicator" : invitation.purpose,
                      own.site,
                      {},
                      own.job_rank};
  if (!invitation.name.empty()) call.what += " in " + invitation.name;
  for (int rank = 0; rank < invitation.size; ++rank) {
    if (arrivals.contains(rank) || is_absent(engine, invitation, rank)) continue;
    if (invitation.members.empty()) {
      call.needs.push_back({rank});
    } else {
      const int member = invitation.members[rank];
      call.needs.push_back({member, engine.find_rank(invitation.world, member)});
    }
  }
  return call;
}

std::optional<sim::Finding> Rendezvous::check_claim(const sim::Engine& engine,
                                                    const Arrivals& present,
                                                    const Arrival& newcomer) {
  if (present.empty()) return std::nullopt;
  const auto same_rank = present.find(newcomer.open.invitation.rank);
  const Arrival& other = (same_rank != present.end() ? same_rank : present.begin())->second;
  const bool places_agree =
      same_rank == present.end() && other.open.invitation.size == newcomer.open.invitation.size;
  if (places_agree && have_one_order(other.open, newcomer.open)) return std::nullopt;
  sim::Explanation explanation;
  for (const Arrival* arrival : {&other, &newcomer}) {
    const Invitation& invitation = arrival->open.invitation;
    explanation.add(arrival->job_rank, engine.site(arrival->transfer.context, arrival->site),
                    fmt::format("joins as member {} of {}", invitation.rank, invitation.size));
  }
  if (places_agree) {
    return explanation.finish(sim::FindingKind::group_mismatch,
                              "the ranks disagree on the order of reduction",
                              "Give NCCL_ALGO, NCCL_PROTO and their kin one value on all ranks.");
  }
  return explanation.finish(sim::FindingKind::group_mismatch,
                            "the ranks disagree on who is in a communicator",
                            "Give all members the same size, and each a rank of its own.");
}

std::optional<sim::Finding> Rendezvous::check_devices(const sim::Engine& engine,
                                                      const Arrivals& all) {
  const auto device_of = [](const Arrival& arrival) {
    return std::pair(arrival.open.node, arrival.open.device);
  };
  std::map<std::pair<int, int>, int> users;
  for (const auto& [rank, arrival] : all) ++users[device_of(arrival)];
  if (users.size() == all.size() || all.begin()->second.open.device < 0) return std::nullopt;

  sim::Explanation explanation;
  for (const auto& [rank, arrival] : all) {
    const auto [node, device] = device_of(arrival);
    if (users[{node, device}] == 1) continue;
    explanation.add(arrival.job_rank, engine.site(arrival.transfer.context, arrival.site),
                    fmt::format("on device {} of node {}", device, node));
  }
  return explanation.finish(sim::FindingKind::duplicate_device,
                            "ranks of one communicator share a device, which NCCL refuses",
                            "Give each rank its own device: the one with its local rank.");
}

}  // namespace manyrank::fakecomm
