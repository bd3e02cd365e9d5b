// Adds to a mismatch or a deadlock what led up to it: each rank's last calls, and the collectives
// at which the ranks' lines began to differ.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "checks/check.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

class HistoryCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::CallsMatched& event) override {
    const std::shared_ptr<const Match>& match = event.match;
    ++matches_;
    for (std::size_t index = 0; index < match->parties.size(); ++index) {
      const auto rank = static_cast<std::size_t>(std::max(match->parties[index].rank, 0));
      if (rank >= recent_.size()) recent_.resize(rank + 1);
      auto& [roles, calls] = recent_[rank];
      roles[++calls % kRecentCalls] = {match, index};
    }
    if (match->number == 0 || !sites_differ(*match, &ContextTable::raw_site)) return;
    Drift& drift = drifts_[match->communicator];
    if (!drift.first.match) drift.first = drift.latest = {match, matches_};
    if (std::exchange(drift.run_end, match->number) + 1 != match->number) {
      drift.latest = {match, matches_};
    }
  }

  // The history goes before the finding's last line, which is its advice.
  void on(const event::Explaining& event) override {
    using enum FindingKind;
    Finding& finding = event.finding;
    const std::array helped{collective_mismatch, p2p_mismatch, deadlock, stall};
    const std::size_t advice = finding.message.rfind('\n');
    if (std::ranges::count(helped, finding.kind) == 0 || advice == std::string::npos) return;
    finding.message.insert(advice, last_calls(finding.ranks) + partings(finding.ranks));
  }

 private:
  static constexpr std::size_t kRecentCalls = 3;
  static constexpr std::size_t kRecentRows = 6;
  static constexpr std::size_t kPartingRows = 3;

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

  [[nodiscard]] const Site& site_of(const Match::Party& party) const {
    return job_.contexts.site(party.transfer.context, party.site);
  }

  // `form` gives the sites raw, or as source lines, which only a finding can afford.
  [[nodiscard]] bool sites_differ(const Match& match, decltype(&ContextTable::site) form) const {
    const auto site = [&](const Match::Party& party) -> const Site& {
      return (job_.contexts.*form)(party.transfer.context, party.site);
    };
    const Site& first = site(match.parties.front());
    return first.known() && std::ranges::any_of(match.parties, [&](const Match::Party& party) {
             return site(party).known() && site(party) != first;
           });
  }

  [[nodiscard]] std::string last_calls(const std::vector<int>& ranks) const {
    Explanation explanation;
    for (std::size_t age = 0; age < kRecentCalls; ++age) {
      for (const int rank : ranks) {
        if (rank < 0 || rank >= std::ssize(recent_) || age >= recent_[rank].calls) continue;
        const std::uint64_t call = recent_[rank].calls - age;
        const Role& role = recent_[rank].roles[call % kRecentCalls];
        explanation.add(rank, site_of(role.party()), fmt::format("call {}: {}", call, role.what()));
      }
    }
    const std::string table = explanation.table(4, kRecentRows);
    return table.empty() ? "" : "\n  The last calls that they finished:" + table;
  }

  [[nodiscard]] std::string partings(const std::vector<int>& ranks) const {
    const auto is_named = [&](const Match::Party& party) {
      return std::ranges::binary_search(ranks, party.rank);
    };
    std::map<std::uint64_t, const Match*> in_order;
    for (const auto& [communicator, drift] : drifts_) {
      for (const Parting* parting : {&drift.first, &drift.latest}) {
        const Match& match = *parting->match;
        if (std::ranges::any_of(match.parties, is_named) &&
            sites_differ(match, &ContextTable::site)) {
          in_order[parting->order] = &match;
        }
      }
    }
    if (in_order.empty()) return "";
    // The first may be harmless, like a broadcast that is written once for its root and once for
    // the rest.
    std::string first = name_parting(*in_order.begin()->second, "first differed");
    if (in_order.size() == 1) return first;
    return first + name_parting(*in_order.rbegin()->second, "last parted");
  }

  [[nodiscard]] std::string name_parting(const Match& match, std::string_view when) const {
    Explanation explanation;
    for (std::size_t index = 0; index < match.parties.size(); ++index) {
      const Match::Party& party = match.parties[index];
      explanation.add(party.rank, site_of(party), match.call_of(index));
    }
    return fmt::format("\n  Their lines {} at collective {}{}:{}", when, match.number, match.where,
                       explanation.table(4, kPartingRows));
  }

  std::vector<Recent> recent_;             // by rank
  std::map<std::uint64_t, Drift> drifts_;  // by communicator
  std::uint64_t matches_ = 0;
};

}  // namespace

std::unique_ptr<Check> make_history_check(const CheckSetup& setup) {
  return std::make_unique<HistoryCheck>(setup);
}

}  // namespace manyrank::sim
