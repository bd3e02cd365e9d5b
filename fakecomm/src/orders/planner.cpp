#include "orders/planner.h"

namespace manyrank::fakecomm {

void Planner::add_member(int node, int job_rank) {
  nodes_.push_back(node);
  job_ranks_.push_back(job_rank);
}

const PlannedCall& Planner::plan_for(const Call& call, std::span<const Call> group,
                                     const Profile& profile, std::uint64_t sequence) {
  if (sequence < first_sequence_ + planned_.size()) return planned_[sequence - first_sequence_];
  next_keys_.clear();
  for (const Call& other : group) {
    if (other.communicator != call.communicator || is_p2p(other.op)) continue;
    if (&other == &call) first_sequence_ = sequence - next_keys_.size();
    next_keys_.emplace_back(other.op, other.type, other.count, other.peer, other.reduce_op);
  }
  if (next_keys_ != keys_ || profile.order == Order::shuffled) {
    std::vector<Call> calls;
    calls.reserve(next_keys_.size());
    for (const auto& [op, type, count, peer, reduce_op] : next_keys_) {
      calls.push_back(
          {.op = op, .type = type, .count = count, .peer = peer, .reduce_op = reduce_op});
    }
    planned_ = plan_group(profile, calls, nodes_, job_ranks_, first_sequence_);
    keys_ = next_keys_;
  }
  return planned_[sequence - first_sequence_];
}

}  // namespace manyrank::fakecomm
