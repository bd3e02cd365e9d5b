#include "engine/context_table.h"

namespace manyrank::sim {

ContextTable::ContextTable(int launched, std::function<Site(const Site&)> source_line)
    : launched_(launched), look_up_(std::move(source_line)), running_ranks_{launched} {
  for (int rank = 0; rank < launched; ++rank) records_.push_back({.rank = rank});
}

ContextId ContextTable::add() {
  records_.emplace_back();
  return static_cast<ContextId>(records_.size() - 1);
}

void ContextTable::identify(ContextId id, const Identify& self) {
  by_world_and_rank_[{self.world, self.rank}] = id;
  if (is_launched(id)) return;
  count_if_running(id, -1);
  (*this)[id].rank = self.rank;
  count_if_running(id, +1);
}

void ContextTable::set_state(ContextId id, RankState state) {
  count_if_running(id, -1);
  (*this)[id].state = state;
  count_if_running(id, +1);
}

void ContextTable::set_world(ContextId id, WorldId world) {
  running_ranks_.resize(std::max(running_ranks_.size(), static_cast<std::size_t>(world) + 1));
  count_if_running(id, -1);
  (*this)[id].world = world;
  count_if_running(id, +1);
}

void ContextTable::count_if_running(ContextId id, int change) {
  if (is_running_rank(id)) running_ranks_[static_cast<std::size_t>((*this)[id].world)] += change;
}

std::optional<ContextId> ContextTable::find_rank(const std::string& world, int rank) const {
  const auto found = by_world_and_rank_.find({world, rank});
  if (found == by_world_and_rank_.end()) return std::nullopt;
  return found->second;
}

const Site& ContextTable::looked_up(const Site& site) const {
  const auto known = source_lines_.find(site);
  if (known != source_lines_.end()) return known->second;
  return source_lines_.emplace(site, look_up_(site)).first->second;
}

}  // namespace manyrank::sim
