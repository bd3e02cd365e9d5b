#pragma once

#include <set>
#include <vector>

#include "rank/pending_transfers.h"

namespace manyrank::sim {

// Tells the engine of the mistakes that a context finds in its own work, each once in a world and a
// test. The engine has the rules, so it decides whether the thread goes on.
class FlagSender {
 public:
  FlagSender(EngineClient& client, PendingTransfers& pending, const SharedCounters& counters)
      : client_(client), pending_(pending), counters_(counters) {}

  void send(Lock& lock, std::vector<Flag> flags) {
    for (Flag& flag : flags) {
      if (const std::uint64_t now = counters_.scope; std::exchange(scope_, now) != now)
        sent_.clear();
      std::vector<SiteId> sites(flag.rows.size());
      std::ranges::transform(flag.rows, sites.begin(), &Flag::Row::site);
      if (!sent_.emplace(flag.kind, sites).second) continue;
      client_.post(std::move(flag));
      pending_.hold(lock, {}, Hold::verdict);
    }
  }

 private:
  EngineClient& client_;
  PendingTransfers& pending_;
  const SharedCounters& counters_;
  std::uint64_t scope_ = 0;  // of those in `sent_`
  std::set<std::pair<FindingKind, std::vector<SiteId>>> sent_;
};

}  // namespace manyrank::sim
