#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "manyrank/fakecomm/communicator.h"

namespace manyrank::fakecomm {

// What one member has connected so far. Only a call that lacks a connection troubles the network's
// Connector. Thread-safe.
class Connections {
 public:
  Connections(sim::Context& context, sim::LaneId communicator, int rank, int size);

  void set_mode(Connecting mode) { mode_ = mode; }
  [[nodiscard]] Connecting mode() const { return mode_; }

  void count_collective() { ++collectives_; }
  [[nodiscard]] bool are_enough_for(const Call& call) const;
  // Begins to connect what this communicator's calls lack. They must have been counted. Returns the
  // exchange if the thread must wait for it.
  std::optional<sim::Ticket> begin(std::span<const Call> calls, sim::SiteId site);
  [[nodiscard]] bool is_busy_in_background();
  void set_timeout(double seconds) { context_.post(sim::LimitLane{lane_, seconds}); }
  void cancel() { context_.post(sim::Cancel{lane_}); }

 private:
  sim::Context& context_;
  sim::LaneId communicator_;
  sim::LaneId lane_;  // of its own, since connecting does not wait for earlier calls
  int rank_;
  int size_;
  std::atomic<Connecting> mode_ = Connecting::holds_thread;
  std::atomic<std::uint64_t> collectives_ = 0;

  mutable std::mutex mutex_;
  bool has_ring_or_tree_ = false;
  std::vector<bool> links_;  // by Link::index
  std::optional<sim::Ticket> in_background_;
};

}  // namespace manyrank::fakecomm
