#pragma once

#include "rank/rank_services.h"

namespace manyrank::sim {

// The ways in which a rank's threads wait for its streams, or ask about them. Context says what
// each of them means.
class HostSyncs {
 public:
  explicit HostSyncs(RankServices& rank) : rank_(rank) {}

  // The event must not change while the lock is released, so it cannot be a stream's tail.
  void synchronize(Lock& lock, const Event& event);
  void synchronize(Lock& lock, Stream stream);
  bool synchronize_within(Lock& lock, const Event& event, WaitLimit limit);
  void catch_up(Lock& lock, const Event& event);
  bool query(Lock& lock, const Event& event);

 private:
  void hold_for(Lock& lock, const Event& event, Hold reason);
  void note_happened(const Event& event);

  RankServices& rank_;
  Spares<Event> spare_events_;
};

}  // namespace manyrank::sim
