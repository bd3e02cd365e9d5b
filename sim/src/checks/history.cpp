#include "checks/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "manyrank/sim/code_site.h"
#include "manyrank/sim/engine.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr std::size_t kRecentRows = 6;
constexpr std::size_t kPartingRows = 3;

const Site& site_of(const Engine& engine, const Match::Party& party) {
  return engine.site(party.transfer.context, party.site);
}

// Only a finding can afford to look up the lines of compiled code.
bool lines_differ(const Engine& engine, const Match& match, bool look_up) {
  const Site& first = site_of(engine, match.parties.front());
  return first.known() && std::ranges::any_of(match.parties, [&](const Match::Party& party) {
           const Site& site = site_of(engine, party);
           return site.known() && site != first &&
                  (!look_up || source_line_of(site) != source_line_of(first));
         });
}

std::string name_parting(const Engine& engine, const Match& match, std::string_view when) {
  Explanation explanation;
  for (std::size_t index = 0; index < match.parties.size(); ++index) {
    const Match::Party& party = match.parties[index];
    explanation.add(party.rank, site_of(engine, party), match.call_of(index));
  }
  return fmt::format("\n  Their lines {} at collective {}{}:{}", when, match.number, match.where,
                     explanation.table(4, kPartingRows));
}

}  // namespace

void History::add(const Engine& engine, const std::shared_ptr<const Match>& match) {
  ++matches_;
  for (std::size_t index = 0; index < match->parties.size(); ++index) {
    const auto rank = static_cast<std::size_t>(std::max(match->parties[index].rank, 0));
    if (rank >= recent_.size()) recent_.resize(rank + 1);
    auto& [roles, calls] = recent_[rank];
    roles[++calls % kRecentCalls] = {match, index};
  }
  if (match->number == 0 || !lines_differ(engine, *match, /*look_up=*/false)) return;
  Drift& drift = drifts_[match->communicator];
  if (!drift.first.match) drift.first = drift.latest = {match, matches_};
  if (std::exchange(drift.run_end, match->number) + 1 != match->number)
    drift.latest = {match, matches_};
}

void History::explain(const Engine& engine, Finding& finding) const {
  const std::size_t advice = finding.message.rfind('\n');
  if (advice == std::string::npos) return;
  finding.message.insert(advice,
                         last_calls(engine, finding.ranks) + partings(engine, finding.ranks));
}

std::string History::last_calls(const Engine& engine, const std::vector<int>& ranks) const {
  Explanation explanation;
  for (std::size_t age = 0; age < kRecentCalls; ++age) {
    for (const int rank : ranks) {
      if (rank < 0 || rank >= std::ssize(recent_) || age >= recent_[rank].calls) continue;
      const std::uint64_t call = recent_[rank].calls - age;
      const Role& role = recent_[rank].roles[call % kRecentCalls];
      explanation.add(rank, site_of(engine, role.party()),
                      fmt::format("call {}: {}", call, role.what()));
    }
  }
  const std::string table = explanation.table(4, kRecentRows);
  return table.empty() ? "" : "\n  The last calls that they finished:" + table;
}

std::string History::partings(const Engine& engine, const std::vector<int>& ranks) const {
  const auto concerns = [&](const Parting& parting) {
    return std::ranges::any_of(parting.match->parties,
                               [&](const Match::Party& party) {
                                 return std::ranges::binary_search(ranks, party.rank);
                               }) &&
           lines_differ(engine, *parting.match, /*look_up=*/true);
  };
  std::map<std::uint64_t, const Match*> in_order;
  for (const auto& [communicator, drift] : drifts_) {
    for (const Parting* parting : {&drift.first, &drift.latest}) {
      if (concerns(*parting)) in_order[parting->order] = parting->match.get();
    }
  }
  if (in_order.empty()) return "";
  // The first may be harmless, like a broadcast that is written once for its root and once for the
  // rest.
  std::string first = name_parting(engine, *in_order.begin()->second, "first differed");
  if (in_order.size() == 1) return first;
  return first + name_parting(engine, *in_order.rbegin()->second, "last parted");
}

}  // namespace manyrank::sim
