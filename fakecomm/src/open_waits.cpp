#include "open_waits.h"

#include <set>

namespace manyrank::fakecomm {
namespace {

// The other ranks that still live, or all of its world if none does.
std::vector<sim::Need> other_ranks(const sim::Engine& engine, sim::ContextId own) {
  std::vector<sim::Need> all;
  std::vector<sim::Need> alive;
  for (std::size_t index = 0; index < engine.context_count(); ++index) {
    const auto id = static_cast<sim::ContextId>(index);
    if (id == own || engine.rank_of(id) < 0) continue;
    const sim::Need need{engine.rank_of(id), id};
    if (engine.world_of(id) == engine.world_of(own)) all.push_back(need);
    if (!has_finished(engine, id)) alive.push_back(need);
  }
  return alive.empty() ? all : alive;
}

}  // namespace

std::optional<sim::StuckCall> OpenWaits::explain(const sim::Engine& engine,
                                                 sim::TransferId transfer) const {
  const auto found = waits_.find(transfer);
  if (found == waits_.end() || has_finished(engine, transfer.context)) return std::nullopt;
  const auto& [what, site, group] = found->second;
  if (group.members.empty()) {
    return sim::StuckCall{.what = what,
                          .site = site,
                          .needs = other_ranks(engine, transfer.context),
                          .needs_any = true};
  }
  std::set<int> present;
  for (const auto& [other, wait] : waits_) {
    if (wait.group.id == group.id) present.insert(wait.group.rank);
  }
  sim::StuckCall call{what, site};
  for (int rank = 0; rank < std::ssize(group.members); ++rank) {
    const int member = group.members[rank];
    if (!present.contains(rank))
      call.needs.push_back({member, engine.find_rank(group.world, member)});
  }
  return call;
}

}  // namespace manyrank::fakecomm
