#include "gloo_matcher.h"

#include <algorithm>

#include "gloo_rules.h"
#include "open_waits.h"

namespace manyrank::fakecomm {
namespace {

constexpr std::uint64_t kFirstGroupId = std::uint64_t{1} << 48U;
// The channels below these are for the keys of stores.
constexpr std::uint64_t kFirstChannel = 1024;
constexpr std::uint64_t kChannels = 4096;
constexpr std::uint64_t kChannelsForCollectives = 8;
constexpr std::uint64_t kChannelsPerGroup = 67;

}  // namespace

void GlooMatcher::join(sim::Engine& engine, sim::TransferId transfer, const JoinGloo& request) {
  const auto [entry, is_new] = groups_.try_emplace(request.group.id);
  Group& group = entry->second;
  if (is_new) {
    group.id = request.group.id;
    group.world = request.group.world;
    group.roster = {kFirstGroupId + ++founded_, request.group.members,
                    " in " + request.group.title()};
  }
  group.contexts[request.group.rank] = transfer.context;
  seats_[{transfer.context, request.handle}] = {&group, request.group.rank};
  engine.finish(transfer);
}

void GlooMatcher::step(sim::Engine& engine, sim::TransferId transfer, StepGloo request) {
  const auto found = seats_.find({transfer.context, request.handle});
  const Seat seat = found->second;
  Group& group = *seat.group;
  if (request.step == GlooStep::leave) {
    group.left.insert(seat.rank);
    seats_.erase(found);
  }
  if (group.has_failed) {
    engine.finish(transfer);
  } else {
    carry_out(engine, transfer, seat, std::move(request));
    release_waiters(engine, group);
  }
  if (std::ssize(group.left) == group.roster.size()) groups_.erase(groups_.find(group.id));
}

void GlooMatcher::carry_out(sim::Engine& engine, sim::TransferId transfer, Seat seat,
                            StepGloo request) {
  auto& [group, rank] = seat;
  GlooCall& call = request.call;
  const bool is_pair = is_p2p(call.op);
  switch (request.step) {
    case GlooStep::enter:
      engine.host_signalled(transfer.context, channel_of(*group, rank, call));
      if (is_pair) return group->pairs.enter(engine, {rank, std::move(call), transfer});
      return group->collectives.enter(engine, {rank, std::move(call), transfer});
    case GlooStep::wait:
    case GlooStep::wait_or_raise:
      group->waiters[transfer] = {rank, request.step == GlooStep::wait_or_raise, std::move(call)};
      return;
    case GlooStep::start:
      is_pair ? group->pairs.start(engine, rank, call)
              : group->collectives.start(engine, rank, call);
      break;
    case GlooStep::retract:
      is_pair ? group->pairs.retract(rank, call) : group->collectives.retract(engine, rank, call);
      break;
    case GlooStep::finish:
      engine.host_awaited(transfer.context, channel_of(*group, rank, call));
      group->pairs.finish(engine, rank, call);
      break;
    case GlooStep::fail:
      group->has_failed = true;
      group->collectives.clear(engine);
      group->pairs.clear();
      break;
    case GlooStep::leave:
      break;
  }
  engine.finish(transfer);
}

void GlooMatcher::release_waiters(sim::Engine& engine, Group& group) {
  std::erase_if(group.waiters, [&](const auto& entry) {
    const auto& [transfer, waiter] = entry;
    if (is_p2p(waiter.call.op) ? group.pairs.is_met(waiter.rank, waiter.call)
                               : group.collectives.is_met(waiter.rank, waiter.call)) {
      engine.host_awaited(transfer.context, channel_of(group, waiter.rank, waiter.call));
    } else if (!would_raise(engine, group, waiter)) {
      return false;
    }
    engine.finish(transfer);
    return true;
  });
}

std::vector<int> GlooMatcher::missing(const Group& group, const Waiter& waiter) {
  return is_p2p(waiter.call.op) ? group.pairs.missing(waiter.rank, waiter.call)
                                : group.collectives.missing(waiter.rank, waiter.call);
}

// Gloo raises an error when a peer closes its connection.
bool GlooMatcher::would_raise(const sim::Engine& engine, const Group& group, const Waiter& waiter) {
  return waiter.may_raise && std::ranges::any_of(missing(group, waiter), [&](int rank) {
           const auto context = group.contexts.find(rank);
           return group.left.contains(rank) ||
                  (context != group.contexts.end() && has_finished(engine, context->second));
         });
}

// Collectives that follow each other get different channels. Otherwise a rank that is slow to wait
// would seem to come after what a quick one did before its next call.
std::uint64_t GlooMatcher::channel_of(const Group& group, int rank, const GlooCall& call) {
  const int receiver = call.op == Op::send ? call.peer : rank;
  const std::uint64_t own =
      is_p2p(call.op) ? kChannelsForCollectives + receiver : call.number % kChannelsForCollectives;
  return kFirstChannel + (group.roster.id * kChannelsPerGroup + own) % kChannels;
}

void GlooMatcher::cancel(sim::TransferId transfer) {
  for (auto& [id, group] : groups_) group.waiters.erase(transfer);
}

std::optional<sim::StuckCall> GlooMatcher::explain(const sim::Engine& engine,
                                                   sim::TransferId transfer) const {
  // Gloo's calls end with their process.
  if (has_finished(engine, transfer.context)) return std::nullopt;
  const auto first = seats_.lower_bound({transfer.context, sim::LaneId{}});
  for (auto seat = first; seat != seats_.end() && seat->first.first == transfer.context; ++seat) {
    const Group& group = *seat->second.group;
    if (const auto found = group.waiters.find(transfer); found != group.waiters.end()) {
      const Waiter& waiter = found->second;
      sim::StuckCall call = stuck_call(engine, group, waiter.call, missing(group, waiter));
      call.may_raise = waiter.may_raise;
      return call;
    }
    if (const GlooCall* const refused = group.collectives.refused(seat->second.rank, transfer)) {
      return stuck_call(engine, group, *refused, group.collectives.absent(*refused));
    }
  }
  return std::nullopt;
}

sim::StuckCall GlooMatcher::stuck_call(const sim::Engine& engine, const Group& group,
                                       const GlooCall& call, const std::vector<int>& needed) {
  sim::StuckCall stuck{.what = gloo::describe(call, group.roster.members) + group.roster.where,
                       .site = call.site,
                       .needs_any = call.peer == GlooCall::kAnyPeer};
  for (const int rank : needed) {
    const int member = group.roster.members[rank];
    const auto context = group.contexts.find(rank);
    stuck.needs.push_back({member, context != group.contexts.end()
                                       ? context->second
                                       : engine.find_rank(group.world, member)});
  }
  return stuck;
}

std::optional<sim::Finding> GlooMatcher::diagnose(const sim::Engine& engine) const {
  std::optional<sim::Finding> chosen;
  for (const auto& [id, group] : groups_) {
    const auto is_judged = [&](const auto& one) { return engine.is_in_current_world(one.second); };
    if (std::ranges::none_of(group.contexts, is_judged)) continue;
    std::optional<sim::Finding> finding = group.collectives.diagnose(engine);
    if (finding && (!chosen || finding->ranks < chosen->ranks)) chosen = std::move(finding);
  }
  return chosen;
}

}  // namespace manyrank::fakecomm
