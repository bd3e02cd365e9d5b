#include "rank/op_queue.h"

#include "rank/race_findings.h"

namespace manyrank::sim {

void OpQueue::add_op(Lock& lock, Stream stream, std::string_view what, SiteId site,
                     std::span<const Access> accesses) {
  if (observer_) observer_(stream, what, accesses);
  const Step step = rank_.streams.next_step();
  std::vector<Flag> races = rank_.races.note_op(stream, step, what, site, accesses);
  rank_.streams.tail(stream).include(stream, {}, step);
  rank_.flags.send(lock, std::move(races));

  if (const auto users = rank_.pending.in_conflict_with(accesses); !users.empty()) {
    rank_.pending.hold(lock, users, Hold::tensor_op);
  }
  rank_.backend->await_engine();
  rank_.spans.add_op(stream, what, site);
}

void OpQueue::add_transfer(Lock& lock, Transfer& transfer, Event* end) {
  rank_.faults.count_call(lock, transfer.lanes);
  if (transfer.parts.size() > 1) rank_.flags.send(lock, races_within(transfer));
  if (transfer.parts.empty()) {
    transfer.parts = {{transfer.accesses.size(), "transfer", transfer.site}};
  }
  if (!transfer.continues_launch) rank_.pending.make_room(lock, transfer.streams);

  // The lock is kept from here until the transfer is in all of its tails.
  StreamTable& streams = rank_.streams;
  const Stream first = transfer.streams.front();
  const std::span<const Stream> others = std::span(transfer.streams).subspan(1);
  if (observer_) observer_(first, "transfer", transfer.accesses);
  Event& point = streams.tail(first);
  for (const Stream stream : others) point.include(streams.tail(stream));
  for (const LaneId lane : transfer.lanes) point.include(streams.tail(lane));

  const Ticket ticket = rank_.pending.next_ticket();
  const Step step = streams.next_step();
  std::vector<Flag> races = rank_.races.note_transfer(transfer, step);
  rank_.spans.add_transfer(first, step, ticket, transfer.parts.front().what, transfer.site);
  for (const Stream stream : transfer.streams) rank_.backend->order_before_engine(stream);
  rank_.pending.submit(ticket, transfer, point);
  rank_.spans.skip();

  for (const Stream stream : transfer.streams) point.include(stream, ticket, step);
  for (const Stream stream : others) streams.tail(stream) = point;
  for (const LaneId lane : transfer.lanes) streams.tail(lane) = point;
  if (end != nullptr) *end = point;

  rank_.flags.send(lock, std::move(races));
  take_turn(lock);
}

}  // namespace manyrank::sim
