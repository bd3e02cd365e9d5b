#include "rank/fault_injector.h"

namespace manyrank::sim {

void FaultInjector::inject(Fault::Kind kind, std::uint64_t at) {
  if (at == 0) throw std::invalid_argument("a fault's calls count from 1");
  const Fault fault{kind, -1, at + (kind == Fault::Kind::oom ? allocations_ : calls_)};
  faults_.push_back(fault);
  client_.post(ExpectFault{fault});
}

// Only the engine knows this context's rank, and whether the fault has fired before a restart.
bool FaultInjector::fires(Lock& lock, Fault::Kind kind, std::uint64_t count) {
  if (faults_.empty()) return false;
  // A copy, since another thread may add a fault while the lock is released.
  for (const Fault& fault : std::vector(faults_)) {
    if (fault.kind != kind || fault.at != count) continue;
    client_.post(ReachFaultPoint{fault, client_.current_site(lock)});
    pending_.poll(lock);
    if (pending_.take_fault_fired()) return true;
  }
  return false;
}

// A communicator fails in the order of its lane, so the calls before the fault always finish.
void FaultInjector::count_call(Lock& lock, std::span<const LaneId> lanes) {
  client_.require_alive();
  const std::uint64_t call = ++calls_;
  if (fires(lock, Fault::Kind::comm_error, call)) {
    for (const LaneId lane : lanes) sever(lane);
  }
  if (!fires(lock, Fault::Kind::kill, call)) return;
  for (std::uint32_t lane = 1; lane <= pending_.lane_count(); ++lane) sever(LaneId{lane});
  client_.die();
  client_.require_alive();
}

}  // namespace manyrank::sim
