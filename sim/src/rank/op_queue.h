#pragma once

#include <span>
#include <string_view>

#include "rank/rank_services.h"

namespace manyrank::sim {

// Puts a context's ops and transfers on their streams, in program order.
class OpQueue {
 public:
  OpQueue(RankServices& rank, bool is_serial) : rank_(rank), is_serial_(is_serial) {}

  // The op runs when this returns, so the thread is held while a transfer uses the same bytes.
  void add_op(Lock& lock, Stream stream, std::string_view what, SiteId site,
              std::span<const Access> accesses);
  // Takes the transfer's contents, and leaves stale ones. `end`, if given, gets the point after it.
  void add_transfer(Lock& lock, Transfer& transfer, Event* end);
  // In a serial job, holds the thread until it is this rank's turn.
  void take_turn(Lock& lock) {
    if (is_serial_) rank_.pending.poll(lock);
  }
  void observe(AccessObserver observer) { observer_ = std::move(observer); }

 private:
  RankServices& rank_;
  bool is_serial_;
  AccessObserver observer_;
};

}  // namespace manyrank::sim
