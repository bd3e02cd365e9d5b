#include "rank/host_syncs.h"

namespace manyrank::sim {

void HostSyncs::synchronize(Lock& lock, const Event& event) {
  rank_.streams.note_asked_about(event);
  hold_for(lock, event, Hold::host_sync);
  rank_.backend->await_engine();
  note_happened(event);
}

void HostSyncs::synchronize(Lock& lock, Stream stream) {
  rank_.spans.close();
  Event end = spare_events_.take();
  end = rank_.streams.tail(stream);
  synchronize(lock, end);
  spare_events_.give_back(std::move(end));
  rank_.backend->await_stream(lock, stream);
}

bool HostSyncs::synchronize_within(Lock& lock, const Event& event, WaitLimit limit) {
  rank_.streams.note_asked_about(event);
  while (!rank_.pending.before(event).empty()) {
    if (rank_.pending.is_broken(event)) {
      throw CommunicatorError("remote process exited or there was a network error (on demand)");
    }
    if (!rank_.pending.hold_within(lock, rank_.pending.before(event), limit)) return false;
  }
  note_happened(event);
  return true;
}

void HostSyncs::catch_up(Lock& lock, const Event& event) {
  hold_for(lock, event, Hold::tensor_op);
  rank_.streams.note_happened(event);  // what runs now may tell the host so
}

bool HostSyncs::query(Lock& lock, const Event& event) {
  if (!rank_.streams.was_asked_about(event)) {
    rank_.streams.note_asked_about(event);
    return false;
  }
  if (!rank_.pending.before(event).empty()) rank_.pending.poll(lock);
  if (!rank_.pending.before(event).empty()) return false;
  rank_.backend->await_engine();
  note_happened(event);
  return true;
}

void HostSyncs::hold_for(Lock& lock, const Event& event, Hold reason) {
  const std::span<const Ticket> unfinished = rank_.pending.before(event);
  if (!unfinished.empty()) rank_.pending.hold(lock, unfinished, reason);
}

void HostSyncs::note_happened(const Event& event) {
  rank_.spans.close();
  rank_.streams.note_happened(event);
}

}  // namespace manyrank::sim
