#include "engine/worlds.h"

#include <algorithm>

namespace manyrank::sim {

void TestTag::add(const Test& test, FindingKind kind) {
  if (test.id.empty()) return;
  const auto covers = [&](const std::string& one) { return one == "*" || one == name_of(kind); };
  is_excused = (id.empty() || is_excused) && std::ranges::any_of(test.excused, covers);
  if (id.empty()) id = test.id;
  runs.insert(test.run);
}

std::vector<WorldId> Worlds::open() const {
  std::vector<WorldId> found;
  for (const WorldId id : ids()) {
    if (id != kCommand && !(*this)[id].has_ended) found.push_back(id);
  }
  found.push_back(kCommand);
  return found;
}

std::vector<ContextId> Worlds::members(WorldId id) const {
  if (id != kCommand) return {(*this)[id].members.begin(), (*this)[id].members.end()};
  std::vector<ContextId> found;
  for (const ContextId context : contexts_.ids()) {
    if (contexts_[context].world == kCommand) found.push_back(context);
  }
  return found;
}

bool Worlds::serves(WorldId id, std::uint64_t run) const {
  return std::ranges::any_of((*this)[id].members, [&](ContextId member) {
    const std::optional<Test>& test = contexts_[member].test;
    return test && test->run == run;
  });
}

const Finding* Worlds::verdict_for(ContextId id) const {
  const std::vector<Finding>& verdict =
      report_.findings.empty() ? (*this)[contexts_[id].world].verdict : report_.findings;
  return verdict.empty() ? nullptr : &verdict.front();
}

const Test* Worlds::current_test() const {
  const auto test_of = [&](ContextId id) {
    const std::optional<Test>& test = contexts_[id].test;
    return test && !test->id.empty() ? &*test : nullptr;
  };
  if (current_ == kCommand) return nullptr;
  if (worker_) return test_of(*worker_);
  for (const ContextId id : (*this)[current_].members) {
    if (const Test* const test = test_of(id)) return test;
  }
  const std::optional<Test>& last = (*this)[current_].last_test;
  return last ? &*last : nullptr;
}

TestTag Worlds::tag_for(FindingKind kind, const std::set<int>& ranks) const {
  TestTag tag;
  const Test* const test = current_test();
  if (test == nullptr) return tag;
  tag.add(*test, kind);
  for (const ContextId id : (*this)[current_].members) {
    const ContextTable::Record& member = contexts_[id];
    if (ranks.contains(member.rank) && member.test && member.test->id == tag.id) {
      tag.add(*member.test, kind);
    }
  }
  return tag;
}

WorldId Worlds::add() {
  worlds_.emplace_back();
  return static_cast<WorldId>(worlds_.size() - 1);
}

void Worlds::move(ContextId id, WorldId world) {
  if (has_failed(contexts_[id].world)) names_.erase(id);
  World& left = (*this)[contexts_[id].world];
  const std::optional<Test>& test = contexts_[id].test;
  if (test && !test->id.empty()) left.last_test = test;
  left.members.erase(id);
  (*this)[world].members.insert(id);
  contexts_.set_world(id, world);
}

WorldId Worlds::enrol(ContextId id, const Identify& self) {
  const WorldId own = contexts_[id].world;
  const bool is_repeated = has_name(id) && names_.at(id).contains(self.world);
  // A rank that fails before it has joined a world gives no name.
  if (self.world.empty() || is_repeated) return own;
  if (own == kCommand && (!are_separate_ || has_name(id))) {
    names_[id].insert(self.world);
    return own;
  }

  std::vector<Enrolment>& known = enrolments_[self.world];
  std::erase_if(known, [&](const Enrolment& one) { return (*this)[one.world].has_ended; });
  auto place = std::ranges::find_if(
      known, [&](const Enrolment& one) { return !one.ranks.contains(self.rank); });
  if (place == known.end()) {
    place = known.insert(known.end(), Enrolment{world_for_new_name(id)});
    World& world = (*this)[place->world];
    if (world.number == 0) world.number = ++report_.worlds;
    world.size = std::max(world.size, self.size);
    world.missing_ranks += self.size;
  }
  place->ranks.insert(self.rank);
  --(*this)[place->world].missing_ranks;
  if (place->world != own) move(id, place->world);
  names_[id].insert(self.world);
  return place->world;
}

// Ranks that use two libraries at once, such as MPI and PyTorch, have one world for both.
WorldId Worlds::world_for_new_name(ContextId id) {
  const WorldId own = contexts_[id].world;
  const bool stays =
      own != kCommand && !has_failed(own) && (has_name(id) || (*this)[own].number == 0);
  return stays ? own : add();
}

void Worlds::give_up_name(ContextId id, const std::string& name) {
  if (!has_name(id)) return;
  names_.at(id).erase(name);
  if (name.empty() || names_.at(id).empty()) names_.erase(id);
}

}  // namespace manyrank::sim
