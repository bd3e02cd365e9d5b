#include "connections.h"

#include "link.h"
#include "manyrank/sim/wire.h"
#include "payload.h"

namespace manyrank::fakecomm {

Connections::Connections(sim::Context& context, sim::LaneId communicator, int rank, int size)
    : context_(context),
      communicator_(communicator),
      lane_(context.new_lane()),
      rank_(rank),
      size_(size),
      links_(2 * static_cast<std::size_t>(size)) {}

bool Connections::are_enough_for(const Call& call) const {
  if (size_ == 1 || mode_ == Connecting::never) return true;
  const std::lock_guard lock(mutex_);
  bool are_enough = has_ring_or_tree_ || !uses_ring_or_tree(call.op);
  for_each_link(call, rank_, size_, [&](Link link) { are_enough &= links_[link.index()]; });
  return are_enough;
}

std::optional<sim::Ticket> Connections::begin(std::span<const Call> calls, sim::SiteId site) {
  const bool holds_thread = mode_ == Connecting::holds_thread;
  Connect connect{communicator_, {}, collectives_, holds_thread};
  const std::lock_guard lock(mutex_);
  for (const Call& call : calls) {
    if (call.communicator != communicator_) continue;
    connect.calls.push_back(call);
    if (!is_p2p(call.op)) --connect.collectives_before;
    has_ring_or_tree_ |= uses_ring_or_tree(call.op);
    for_each_link(call, rank_, size_, [&](Link link) { links_[link.index()] = true; });
  }
  const sim::Ticket ticket =
      context_.begin_exchange({lane_}, site, sim::wire::encode(Payload(std::move(connect))));
  if (holds_thread) return ticket;
  in_background_ = ticket;
  return std::nullopt;
}

bool Connections::is_busy_in_background() {
  std::unique_lock lock(mutex_);
  const std::optional<sim::Ticket> ticket = in_background_;
  lock.unlock();
  return ticket && !context_.is_finished(*ticket);
}

}  // namespace manyrank::fakecomm
