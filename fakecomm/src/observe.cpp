#include "observe.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "mismatch.h"
#include "traffic.h"

namespace manyrank::fakecomm {

void announce_collective(sim::Engine& engine, const Clique& clique,
                         std::span<const int> overflowed) {
  sim::Match match{
      .communicator = clique.id, .number = clique.collectives_done + 1, .where = clique.where()};
  auto present = clique.members | std::views::filter(&Member::oldest_collective);
  match.parties.reserve(clique.present());
  for (const Member& member : present) {
    const Posted& posted = member.collectives.front();
    match.parties.push_back({posted.transfer, member.job_rank, posted.call->site});
  }
  const std::string& owner = present.front().oldest_collective()->owner;
  const bool has_one_owner = std::ranges::all_of(
      present, [&](const Member& member) { return member.oldest_collective()->owner == owner; });
  for (const Member& member : present) {
    match.calls.push_back(describe(clique, *member.oldest_collective()));
    if (has_one_owner) break;
  }
  for (const int rank : overflowed) {
    const Member& member = clique.members[rank];
    const Call& call = *member.oldest_collective();
    engine.note_overflow(
        member.context,
        {sim::FindingKind::overflow,
         fmt::format("a reduction of finite {} values is not finite", name_of(call.type)),
         {{member.job_rank, engine.site(member.context, call.site),
           match.call_of(rank) + match.where}},
         "Divide before summing, or reduce in a wider type."});
  }
  if (engine.wants_timeline()) {
    std::vector<const Call*> calls(clique.members.size());
    std::ranges::transform(clique.members, calls.begin(), &Member::oldest_collective);
    add_collective_traffic(clique, calls, match);
  }
  engine.matched(std::move(match));
}

void announce_answer(sim::Engine& engine, const Endpoint& endpoint, const Posted& posted) {
  const Clique& clique = *endpoint.clique;
  engine.matched({.parties = {{posted.transfer, endpoint.member().job_rank, posted.call->site}},
                  .calls = {describe(clique, *posted.call)},
                  .communicator = clique.id,
                  .where = clique.where()});
}

void announce_pair(sim::Engine& engine, const Clique& clique, int from, const Posted& send, int to,
                   const Posted& receive) {
  const Member& sender = clique.members[from];
  const Member& receiver = clique.members[to];
  sim::Match match{.parties = {{send.transfer, sender.job_rank, send.call->site},
                               {receive.transfer, receiver.job_rank, receive.call->site}},
                   .calls = {describe(clique, *send.call), describe(clique, *receive.call)},
                   .communicator = clique.id,
                   .where = clique.where()};
  if (engine.wants_timeline()) add_pair_traffic(sender, receiver, *send.call, match);
  engine.matched(std::move(match));
}

}  // namespace manyrank::fakecomm
