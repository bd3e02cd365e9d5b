// When ranks run pytest themselves, one whose test fails leaves out the rest of that test's calls.
// This puts such a failure before the mismatch or the hang that follows.

#include <algorithm>
#include <array>

#include "checks/check.h"

namespace manyrank::sim {
namespace {

class FailedTestsCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::TestFailed& event) override {
    const ContextTable::Record& context = job_.contexts[event.context];
    if (context.rank < 0 || !context.test) return;
    failures_[event.context].push_back({context.test->id, {context.rank, event.site, event.error}});
  }

  // Ranks that meet in a later test are in step again.
  void on(const event::CallsMatched& event) override {
    if (failures_.empty()) return;
    const std::vector<Match::Party>& parties = event.match->parties;
    const std::string id = test_of(parties.front().transfer.context);
    const auto is_in_step = [&](const Match::Party& party) {
      const ContextId context = party.transfer.context;
      return test_of(context) == id &&
             (!failures_.contains(context) || failures_.at(context).back().test != id);
    };
    if (std::ssize(parties) >= job_.worlds.size_of(job_.worlds.current()) &&
        std::ranges::all_of(parties, is_in_step)) {
      failures_.clear();
    }
  }

  void on(const event::Decided& event) override {
    using enum FindingKind;
    const std::array follows{collective_mismatch, p2p_mismatch, group_mismatch, deadlock, stall};
    if (std::ranges::count(follows, event.findings.front().kind) == 0) return;
    Remark remark{rank_failed, {}, {}, "Fix this first; the next finding came after it."};
    for (const auto& [context, failures] : failures_) {
      const auto first = std::ranges::find_if(failures, [&](auto& one) { return !is_shared(one); });
      if (first == failures.end()) continue;
      if (remark.rows.empty()) remark.headline = " failed in " + first->test;
      if (remark.headline.ends_with(first->test)) remark.rows.push_back(first->row);
    }
    if (remark.rows.empty()) return;
    event.findings.insert(event.findings.begin(), PendingFindings::finding_of(remark));
  }

 private:
  struct Failure {
    std::string test;
    Remark::Row row;
  };

  [[nodiscard]] std::string test_of(ContextId id) const {
    const std::optional<Test>& test = job_.contexts[id].test;
    return test ? test->id : "";
  }

  // A test that fails at one line on all ranks leaves them in step.
  [[nodiscard]] bool is_shared(const Failure& failure) const {
    const auto is_same = [&](const Failure& other) {
      return other.test == failure.test && other.row.site == failure.row.site;
    };
    return std::ranges::count_if(failures_, [&](const auto& entry) {
             return std::ranges::any_of(entry.second, is_same);
           }) >= job_.worlds.size_of(job_.worlds.current());
  }

  std::map<ContextId, std::vector<Failure>> failures_;  // since the ranks were last in step
};

}  // namespace

std::unique_ptr<Check> make_failed_tests_check(const CheckSetup& setup) {
  return std::make_unique<FailedTestsCheck>(setup);
}

}  // namespace manyrank::sim
