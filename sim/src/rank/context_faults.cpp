// Faults on demand, as the rank that they strike sees them, and as its peers do.

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "manyrank/sim/context.h"

namespace manyrank::sim {

void Context::inject(Fault::Kind kind, std::uint64_t at) {
  if (at == 0) throw std::invalid_argument("a fault's calls count from 1");
  const Lock lock(mutex_);
  const Fault fault{kind, -1, at + (kind == Fault::Kind::oom ? allocations_ : calls_)};
  faults_.push_back(fault);
  link_->post(ExpectFault{fault});
}

// Only the engine knows this context's rank, and whether the fault has struck before a restart.
bool Context::strikes(Lock& lock, Fault::Kind kind, std::uint64_t count) {
  for (const Fault& fault : std::vector(faults_)) {
    if (fault.kind != kind || fault.at != count) continue;
    lock.unlock();
    const SiteId site = intern(embedding_->site(/*while_freeing=*/false));
    lock.lock();
    link_->post(ReachFaultPoint{fault, site});
    hold(lock, {}, Hold::host_sync);
    if (std::exchange(fault_fired_, false)) return true;
  }
  return false;
}

void Context::count_allocation(Lock& lock, int device, std::size_t size) {
  if (!strikes(lock, Fault::Kind::oom, ++allocations_)) return;
  ++memory_.stats(device).failures;
  throw OutOfMemory(fmt::format("Tried to allocate {} on GPU {}, and was refused on demand.",
                                format_size(size), device));
}

// A communicator fails in the order of its lane, so the calls before the fault always finish.
void Context::count_call(Lock& lock, const std::vector<LaneId>& lanes) {
  const auto sever = [&](LaneId lane) { queue_exchange({.lanes = {lane}, .severs = true}); };
  if (is_dead_) hold(lock, {}, Hold::host_sync);
  const std::uint64_t call = ++calls_;
  if (strikes(lock, Fault::Kind::comm_error, call)) std::ranges::for_each(lanes, sever);
  if (!strikes(lock, Fault::Kind::kill, call)) return;
  for (std::uint32_t lane = 1; lane <= last_lane_; ++lane) sever(LaneId{lane});
  link_->post(Exit{Exit::Cause::signal, SIGKILL});
  is_dead_ = true;
  embedding_->die();
  hold(lock, {}, Hold::host_sync);
}

bool Context::is_broken(const Event& event) const {
  return std::ranges::any_of(broken_, [&](Ticket ticket) {
    const auto transfer = pending_.find(ticket);
    return transfer != pending_.end() && !transfer->second.streams.empty() &&
           event.last_of(transfer->second.streams.front()).ticket >= ticket;
  });
}

void Context::synchronize_or_fail(const Event& event) {
  Lock lock(mutex_);
  asked_about_.include(event);
  while (!unfinished(event).empty()) {
    if (is_broken(event)) {
      throw CommunicatorError("remote process exited or there was a network error (on demand)");
    }
    hold(lock, unfinished(event), Hold::watchful);
  }
  close_span();
  host_.include(event);
}

bool Context::has_failed(const Event& event) {
  const Lock lock(mutex_);
  return is_broken(event);
}

bool Context::has_failed(LaneId lane) {
  Lock lock(mutex_);
  if (!pending_.empty()) hold(lock, {}, Hold::host_sync);
  return std::ranges::any_of(broken_, [&](Ticket ticket) {
    const auto transfer = pending_.find(ticket);
    return transfer != pending_.end() && std::ranges::count(transfer->second.lanes, lane) != 0;
  });
}

}  // namespace manyrank::sim
