#pragma once

#include <span>
#include <vector>

#include "rank/pending_transfers.h"

namespace manyrank::sim {

// Counts a context's calls and allocations, and makes the chosen ones fail.
class FaultInjector {
 public:
  FaultInjector(std::vector<Fault> faults, EngineClient& client, PendingTransfers& pending)
      : client_(client), pending_(pending), faults_(std::move(faults)) {}

  // Adds a fault at the `at`-th call or allocation from now.
  void inject(Fault::Kind kind, std::uint64_t at);
  // False if this allocation is to fail.
  bool count_allocation(Lock& lock) { return !fires(lock, Fault::Kind::oom, ++allocations_); }
  // May break the communicators of these lanes, or kill the rank.
  void count_call(Lock& lock, std::span<const LaneId> lanes);

 private:
  bool fires(Lock& lock, Fault::Kind kind, std::uint64_t count);
  void sever(LaneId lane) { pending_.submit_exchange({.lanes = {lane}, .severs = true}); }

  EngineClient& client_;
  PendingTransfers& pending_;
  std::vector<Fault> faults_;
  std::uint64_t calls_ = 0;
  std::uint64_t allocations_ = 0;
};

}  // namespace manyrank::sim
