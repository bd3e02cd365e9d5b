#include "engine/world_changes.h"

#include <algorithm>

namespace manyrank::sim {

void WorldChanges::identify(ContextId id, const Identify& self) {
  const WorldId from = job_.contexts[id].world;
  const bool has_moved = job_.worlds.enrol(id, self) != from;
  job_.contexts.identify(id, self);
  job_.report.ranks = std::max(job_.report.ranks, self.size);
  if (has_moved) after_move(id, from);
  for (const UseDevice& use : std::exchange(early_devices_[id], {})) {
    if (has_moved) checks_.publish(event::DeviceUsed{id, use});
  }
  checks_.publish(event::Identified{id, self});
}

void WorldChanges::leave(ContextId id, const std::string& name) {
  job_.worlds.give_up_name(id, name);
  start_afresh_if_free(id);
}

void WorldChanges::note_test(ContextId id, Test test) {
  job_.worlds.separate();
  job_.contexts[id].test = std::move(test);
  start_afresh_if_free(id);
  if (job_.contexts[id].world == Worlds::kCommand && !job_.worlds.has_name(id)) {
    job_.worlds.move(id, job_.worlds.add());
  }
}

void WorldChanges::note_device(ContextId id, const UseDevice& use) {
  if (!job_.worlds.has_name(id)) early_devices_[id].push_back(use);
  checks_.publish(event::DeviceUsed{id, use});
}

void WorldChanges::note_exit(ContextId id) {
  end_if_deserted(job_.contexts[id].world, /*expects_missing_ranks=*/true);
  job_.worlds.work_for(id);
}

void WorldChanges::end_deserted_worlds(std::uint64_t run) {
  for (const WorldId world : job_.worlds.open()) {
    if (!job_.worlds.serves(world, run)) continue;
    // Workers that have destroyed their group wait for the next test, and need not take it along.
    const Worlds::World& state = job_.worlds[world];
    const std::vector<ContextId> members = job_.worlds.members(world);
    const auto is_alive = [&](ContextId id) {
      return job_.contexts[id].state != RankState::finished;
    };
    const auto is_in_it = [&](ContextId id) { return is_alive(id) && job_.worlds.has_name(id); };
    if (state.number != 0 && state.missing_ranks <= 0 && std::ranges::none_of(members, is_in_it)) {
      for (const ContextId id : members | std::views::filter(is_alive)) {
        if (job_.contexts[id].state == RankState::running) job_.worlds.move(id, job_.worlds.add());
      }
    }
    end_if_deserted(world, /*expects_missing_ranks=*/false);
  }
}

void WorldChanges::start_afresh_if_free(ContextId id) {
  const WorldId from = job_.contexts[id].world;
  if (!job_.worlds.has_failed(from) || job_.worlds.has_name(id)) return;
  job_.worlds.move(id, job_.worlds.add());
  after_move(id, from);
}

void WorldChanges::after_move(ContextId id, WorldId from) {
  if (job_.worlds.has_failed(from)) {
    job_.contexts.set_state(id, RankState::running);
    scheduler_.drop_transfers(id);
  }
  end_if_deserted(from, /*expects_missing_ranks=*/true);
  job_.worlds.work_for(id);
}

void WorldChanges::end_if_deserted(WorldId world, bool expects_missing_ranks) {
  const Worlds::World& state = job_.worlds[world];
  const auto is_gone = [&](ContextId id) { return job_.contexts[id].state == RankState::finished; };
  if (world == Worlds::kCommand || state.has_ended ||
      (expects_missing_ranks && state.missing_ranks > 0) ||
      !std::ranges::all_of(state.members, is_gone)) {
    return;
  }
  verdict_.end_world(world);
  if (job_.controls.wants_timeline()) return;  // it draws the calls that have never finished
  for (const ContextId id : state.members) scheduler_.drop_transfers(id);
}

}  // namespace manyrank::sim
