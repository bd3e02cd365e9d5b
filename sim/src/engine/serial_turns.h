#pragma once

#include <algorithm>
#include <optional>
#include <random>

#include "engine/held_threads.h"

namespace manyrank::sim {

// In a serial job, chooses the one rank that gets replies. The seed alone decides the order.
class SerialTurns {
 public:
  SerialTurns(const Controls& controls, const ContextTable& contexts, const HeldThreads& held)
      : is_on_(controls.serial), draws_(controls.seed), contexts_(contexts), held_(held) {}

  [[nodiscard]] std::optional<ContextId> turn() const { return turn_; }
  [[nodiscard]] bool is_turn_free() const { return is_on_ && !turn_; }
  [[nodiscard]] bool may_run(ContextId id) const {
    return !is_on_ || !contexts_.is_launched(id) || turn_ == id;
  }

  // A rank's turn ends when it waits or finishes.
  void end_turn_if_over(ContextId id) {
    if (turn_ != id) return;
    if (contexts_[id].state == RankState::finished || !held_.of(id).empty()) turn_.reset();
  }

  // Gives the turn to a rank whose wait is over, if there is one. The first turn comes only once
  // all ranks wait for one.
  std::optional<ContextId> pass_turn() {
    std::vector<ContextId> ready;
    for (const ContextId id : contexts_.ids()) {
      if (!contexts_.is_launched(id)) break;
      if (!has_begun_ && contexts_.is_running_rank(id)) return std::nullopt;
      const auto is_over = [&](const Await& wait) { return held_.is_over(id, wait); };
      if (std::ranges::any_of(held_.of(id), is_over)) ready.push_back(id);
    }
    if (ready.empty()) return std::nullopt;
    has_begun_ = true;
    return turn_ = ready[draws_() % ready.size()];
  }

 private:
  bool is_on_;
  std::mt19937_64 draws_;
  const ContextTable& contexts_;
  const HeldThreads& held_;
  std::optional<ContextId> turn_;
  bool has_begun_ = false;
};

}  // namespace manyrank::sim
