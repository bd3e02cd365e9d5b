#pragma once

#include <array>
#include <map>

#include "manyrank/sim/match.h"

namespace manyrank::sim {

class Engine;

// What led up to a mismatch or a deadlock: each rank's last calls, and where the ranks' lines part.
class History {
 public:
  void add(const Engine& engine, const std::shared_ptr<const Match>& match);
  // Puts it before the finding's last line.
  void explain(const Engine& engine, Finding& finding) const;

 private:
  static constexpr std::size_t kRecentCalls = 3;

  // A collective that the ranks made from different lines.
  struct Parting {
    std::shared_ptr<const Match> match;
    std::uint64_t order = 0;
  };
  struct Recent {
    std::array<Role, kRecentCalls> roles;  // call k is at k modulo their number
    std::uint64_t calls = 0;
  };
  struct Drift {
    Parting first;
    Parting latest;             // the first of the last unbroken run
    std::uint64_t run_end = 0;  // its last collective
  };

  [[nodiscard]] std::string last_calls(const Engine& engine, const std::vector<int>& ranks) const;
  [[nodiscard]] std::string partings(const Engine& engine, const std::vector<int>& ranks) const;

  std::vector<Recent> recent_;             // by rank
  std::map<std::uint64_t, Drift> drifts_;  // by communicator
  std::uint64_t matches_ = 0;
};

}  // namespace manyrank::sim
