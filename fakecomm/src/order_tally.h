#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "manyrank/fakecomm/nccl_log.h"
#include "manyrank/sim/report.h"

namespace manyrank::fakecomm {

// Tells the report how many of a job's reductions took the order that was asked for. Like the
// report's own count, it counts a collective once for each rank.
class OrderTally {
 public:
  void add_communicator(const Profile& profile);
  void add(const Profile& profile, const Call& call, int ranks, const PlannedCall& planned);
  void add_to(sim::Report& report) const;

 private:
  struct Obstacle {
    std::uint64_t calls = 0;
    // The smallest of them, so that it does not depend on timing: its bytes, op and ranks.
    std::tuple<std::uint64_t, Op, int> example;
  };

  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] std::string to_text() const;

  std::set<std::string> notices_;  // for orders that no log has asked for
  std::shared_ptr<const NcclLog> log_;
  std::uint64_t followed_ = 0;
  std::uint64_t not_followed_ = 0;
  std::uint64_t orderless_ = 0;  // whose result is the same in any order
  std::map<std::string, Obstacle> obstacles_;
  std::map<std::string, std::uint64_t> assumptions_;
};

}  // namespace manyrank::fakecomm
