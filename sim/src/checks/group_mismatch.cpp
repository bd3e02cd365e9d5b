// Compares the process groups that the ranks of each world create, in order.
//
// PyTorch names a group by counting the calls of new_group, and its members find each other under
// that name in the store. So the members must give one list in calls of the same number, and no
// other group that meets there may have that number. Gloo's meet at once, and NCCL's are left to
// the fabric. What a rank says of a group that it is not in does not matter.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "checks/check.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

class GroupMismatchCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::Identified& event) override { enrol(event.context, event.self); }

  void on(const event::GroupDeclared& event) override {
    if (job_.recovery.is_excused(event.context)) return;
    const DeclareGroup& group = event.group;
    World& world = enrol(event.context, group.self);
    const int rank = group.self.rank;
    world.open[++world.declared[rank]][rank] = {group.members,
                                                job_.contexts.site(event.context, group.site),
                                                group.needs_outsiders, group.may_share_name};
    review(world, /*partial=*/false);
  }

  void on(const event::FaultFired& event) override {
    if (event.kind == Fault::Kind::oom) return;
    for (auto& [name, world] : worlds_) world.has_fault |= world.ranks.contains(event.context);
  }

  void on(const event::Exited& event) override {
    for (auto& [name, world] : worlds_) {
      if (!event.is_clean || !world.ranks.contains(event.context)) continue;
      world.finished.insert(world.ranks[event.context]);
      review(world, /*partial=*/false);
    }
  }

  // Groups that differ can lead to any other finding, before all ranks have created theirs.
  void on(const event::Deciding& /*event*/) override { review_what_there_is(); }
  void on(const event::WorldEnded& /*event*/) override { review_what_there_is(); }

 private:
  struct Claim {
    std::vector<int> members;
    Site site;
    bool needs_outsiders = false;
    bool may_share_name = false;
  };
  struct World {
    int size = 0;
    std::map<int, int> declared;               // by rank
    std::map<int, std::map<int, Claim>> open;  // by the group's number, then by rank
    std::map<ContextId, int> ranks;
    std::set<int> finished;
    bool has_fault = false;  // so ranks may end without a group that the survivors create
  };

  World& enrol(ContextId context, const Identify& self) {
    World& world = worlds_[self.world];
    world.size = self.size;
    world.ranks[context] = self.rank;
    return world;
  }

  void review_what_there_is() {
    for (auto& [name, world] : worlds_) review(world, /*partial=*/true);
  }

  // Judges the groups on which all ranks have spoken, or with `partial` all. Only the first
  // disagreement is reported, since the others follow from it.
  void review(World& world, bool partial) {
    std::optional<Remark> first;
    for (; !world.open.empty(); world.open.erase(world.open.begin())) {
      const auto& [number, claims] = *world.open.begin();
      const auto silent =
          std::ranges::count_if(world.finished, [&](int rank) { return !claims.contains(rank); });
      if (!partial && std::ssize(claims) + silent < world.size) break;
      if (!first) first = compare(world, number, claims);
    }
    if (first) findings().add_root_cause(*first);
  }

  static bool members_disagree(const std::map<int, Claim>& claims) {
    return std::ranges::any_of(claims, [&](const auto& one) {
      const std::vector<int>& members = one.second.members;
      return std::ranges::count(members, one.first) != 0 &&
             std::ranges::any_of(members, [&](int member) {
               return claims.contains(member) && claims.at(member).members != members;
             });
    });
  }

  // A single rank reads no key.
  static bool share_keys(const std::map<int, Claim>& claims) {
    std::set<std::vector<int>> readers;
    for (const auto& [rank, claim] : claims) {
      const bool is_member = std::ranges::count(claim.members, rank) != 0;
      if (is_member && claim.members.size() > 1 && !claim.may_share_name) {
        readers.insert(claim.members);
      }
    }
    return readers.size() > 1;
  }

  static std::optional<Remark> compare(const World& world, int number,
                                       const std::map<int, Claim>& claims) {
    const Claim& first = claims.begin()->second;
    Remark remark{
        FindingKind::group_mismatch,
        fmt::format("the ranks disagree on process group {}", number),
        {},
        "Make every rank create every group, in the same order, also those that it is not in."};
    bool differ = members_disagree(claims);
    if (!differ && share_keys(claims)) {
      differ = true;
      remark.advice.insert(
          0, "These groups get one name, and so read each other's keys in the store. ");
    }
    for (const auto& [rank, claim] : claims) {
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

  std::map<std::string, World> worlds_;
};

}  // namespace

std::unique_ptr<Check> make_group_mismatch_check(const CheckSetup& setup) {
  return std::make_unique<GroupMismatchCheck>(setup);
}

}  // namespace manyrank::sim
