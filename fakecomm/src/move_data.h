#pragma once

// Which bytes go where in each kind of call. The calls have been matched and checked.

#include <span>

#include "data_mover.h"
#include "manyrank/fakecomm/profile.h"

namespace manyrank::fakecomm {

// One communicator's plans. Programs repeat their calls, so the last plan is kept.
class Planner {
 public:
  // `sequence` counts the communicator's collectives. The plan lasts until the next call.
  const Plan& plan_for(std::span<const Party> parties, const Profile& profile,
                       std::uint64_t sequence);

 private:
  std::optional<std::tuple<Op, DataType, std::uint64_t>> planned_;
  Plan plan_;
};

// The parties are in rank order. The reductions are left to DataMover::reduce.
void copy_collective(DataMover& mover, std::span<const Party> parties);
void copy_pair(DataMover& mover, const Party& sender, const Party& receiver);

}  // namespace manyrank::fakecomm
