#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "manyrank/fakecomm/plan.h"

namespace manyrank::fakecomm {

// One communicator's plans. Programs repeat their calls, so those of the last group are kept.
class Planner {
 public:
  void add_member(int node, int job_rank);

  // `call` is one of `group`, which has all that one member has launched with it. `sequence` counts
  // the communicator's collectives. The result lasts until the next call.
  const PlannedCall& plan_for(const Call& call, std::span<const Call> group, const Profile& profile,
                              std::uint64_t sequence);

 private:
  using Key = std::tuple<Op, DataType, std::uint64_t, int, ReduceOp>;

  std::vector<int> nodes_;
  std::vector<int> job_ranks_;
  std::vector<Key> keys_;       // of the last group's collectives
  std::vector<Key> next_keys_;  // kept for its buffer
  std::vector<PlannedCall> planned_;
  std::uint64_t first_sequence_ = 0;
};

}  // namespace manyrank::fakecomm
