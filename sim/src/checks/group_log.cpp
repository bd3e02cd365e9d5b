#include "checks/group_log.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "manyrank/sim/explanation.h"

namespace manyrank::sim {

void GroupLog::enrol(ContextId context, const Identify& self) {
  World& world = worlds_[self.world];
  world.size = self.size;
  world.ranks[context] = self.rank;
}

void GroupLog::note_fault(ContextId context) {
  for (auto& [name, world] : worlds_) world.has_fault |= world.ranks.contains(context);
}

std::vector<Remark> GroupLog::declare(ContextId context, const DeclareGroup& request, Site site) {
  enrol(context, request.self);
  World& world = worlds_[request.self.world];
  const int rank = request.self.rank;
  world.open[++world.declared[rank]][rank] = {request.members, std::move(site),
                                              request.needs_outsiders};
  return review(world, /*partial=*/false);
}

std::vector<Remark> GroupLog::leave(ContextId context) {
  std::vector<Remark> remarks;
  for (auto& [name, world] : worlds_) {
    if (!world.ranks.contains(context)) continue;
    world.finished.insert(world.ranks[context]);
    std::ranges::move(review(world, /*partial=*/false), std::back_inserter(remarks));
  }
  return remarks;
}

std::vector<Remark> GroupLog::close() {
  std::vector<Remark> remarks;
  for (auto& [name, world] : worlds_) {
    std::ranges::move(review(world, /*partial=*/true), std::back_inserter(remarks));
  }
  return remarks;
}

// Only the first disagreement of those that are decided together: the others follow from it.
std::vector<Remark> GroupLog::review(World& world, bool partial) {
  std::vector<Remark> remarks;
  while (!world.open.empty()) {
    const auto& [number, claims] = *world.open.begin();
    const auto silent =
        std::ranges::count_if(world.finished, [&](int rank) { return !claims.contains(rank); });
    if (!partial && std::ssize(claims) + silent < world.size) break;
    if (auto remark = compare(world, number, claims); remark && remarks.empty())
      remarks.push_back(*remark);
    world.open.erase(world.open.begin());
  }
  return remarks;
}

std::optional<Remark> GroupLog::compare(const World& world, int number,
                                        const std::map<int, Claim>& claims) {
  const Claim& first = claims.begin()->second;
  Remark remark{
      FindingKind::group_mismatch,
      fmt::format("the ranks disagree on process group {}", number),
      {},
      "Make every rank create every group, in the same order, also those that it is not in."};
  bool differ = false;
  for (const auto& [rank, claim] : claims) {
    differ |= claim.members != first.members;
    remark.rows.push_back({rank, claim.site,
                           std::ranges::is_sorted(claim.members) && !claim.members.empty()
                               ? "new_group of " + name_ranks(claim.members)
                               : fmt::format("new_group({})", claim.members)});
  }
  for (const int rank : world.finished) {
    if (claims.contains(rank) || !first.needs_outsiders || world.has_fault) continue;
    differ = true;
    remark.rows.push_back({rank, {}, "finished without it"});
  }
  return differ ? std::optional(remark) : std::nullopt;
}

}  // namespace manyrank::sim
