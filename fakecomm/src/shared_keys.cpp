#include "shared_keys.h"

#include "manyrank/sim/explanation.h"

namespace manyrank::fakecomm {

bool SharedKeys::admit(sim::Engine& engine, const std::string& id, std::vector<Member> members) {
  const std::size_t begin = id.find('#');
  const std::size_t end = id.rfind('#');
  if (begin == end || members.size() < 2) return true;
  const Key key{engine.world_of(members.front().context), id.substr(0, begin) + id.substr(end)};
  const auto known = first_readers_.find(key);
  if (known == first_readers_.end() || known->second.first == id) {
    for (const Member& member : members) keys_[{member.context, member.lane}] = key;
    first_readers_[key] = {id, std::move(members)};
    return true;
  }

  sim::Remark remark{sim::FindingKind::group_mismatch,
                     "the ranks use different process groups that have one name",
                     {},
                     "These groups read each other's keys in the store. Make every rank create "
                     "every group, in the same order, also those that it is not in."};
  for (const std::vector<Member>* group : {&known->second.second, &members}) {
    std::vector<int> ranks;
    for (const Member& member : *group) ranks.push_back(member.rank);
    for (const Member& member : *group) {
      remark.rows.push_back({member.rank, engine.site(member.context, member.site),
                             "first uses the group of " + sim::name_ranks(ranks)});
    }
  }
  return !engine.weigh(std::move(remark), sim::Severity::error);
}

void SharedKeys::forget(sim::ContextId context, sim::LaneId lane) {
  if (const auto key = keys_.extract({context, lane})) first_readers_.erase(key.mapped());
}

}  // namespace manyrank::fakecomm
