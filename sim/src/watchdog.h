#pragma once

#include <chrono>

#include "manyrank/sim/engine.h"

namespace manyrank::sim {

// A host's clock: tells the engine when the job has been quiet for a while, or for too long.
class Watchdog {
 public:
  static constexpr double kSettleSeconds = 5;

  // With `stall_seconds` of 0, no wait is too long.
  explicit Watchdog(double stall_seconds) : stall_seconds_(stall_seconds) {}

  // Asking for news is no progress: a rank that polls forever must still be reported.
  static bool is_progress(const Request& request) {
    const auto* wait = std::get_if<Await>(&request);
    return wait == nullptr || !wait->tickets.empty();
  }

  void hear(const Request& request) {
    if (!is_progress(request)) return;
    last_progress_ = Clock::now();
    settled_ = false;
  }

  void check(Engine& engine) {
    const double quiet = std::chrono::duration<double>(Clock::now() - last_progress_).count();
    const bool stalled = stall_seconds_ > 0 && quiet >= stall_seconds_;
    if ((stalled || quiet >= kSettleSeconds) && !std::exchange(settled_, true)) engine.settle();
    if (stalled) engine.declare_stall(stall_seconds_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  double stall_seconds_;
  Clock::time_point last_progress_ = Clock::now();
  bool settled_ = false;
};

}  // namespace manyrank::sim
