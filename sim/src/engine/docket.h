#pragma once

#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "manyrank/sim/controls.h"
#include "manyrank/sim/match.h"

namespace manyrank::sim {

// The errors that wait for a verdict, and the warnings.
//
// Ranks reach one bug at different moments. If the first to arrive ended the job, the finding
// would name other ranks in each run. So errors wait here until the other ranks have stopped too.
class Docket {
 public:
  explicit Docket(std::vector<Rule> rules) : rules_(std::move(rules)) {}

  // Files it as the rules say. True if it is an error.
  bool weigh(Remark remark, Severity usual);
  void accuse(Remark remark, bool by_signal = false);
  void accuse(Finding finding) { suspects_.push_back({std::move(finding)}); }

  [[nodiscard]] bool has_suspects() const { return !suspects_.empty(); }
  // Root cause first.
  [[nodiscard]] std::vector<Finding> verdict() const;
  void add_warnings_to(Report& report) const;

  static Finding finding_of(const Remark& remark);
  using Key = std::tuple<FindingKind, std::string, std::vector<Site>>;
  static Key key_of(const Remark& remark);

 private:
  // A remark, and what it has taken from others.
  struct Case {
    Remark remark;
    std::map<int, int> rows_by_rank;

    void absorb(Remark other);
  };
  struct Suspect {
    std::variant<Finding, Case> charge;
    bool by_signal = false;

    [[nodiscard]] FindingKind kind() const;
    [[nodiscard]] Finding finding() const;
  };

  std::vector<Rule> rules_;
  std::vector<Suspect> suspects_;
  std::map<Key, std::size_t> suspect_of_;
  std::map<Key, Case> warnings_;
  std::set<std::pair<FindingKind, Site>> silenced_;
};

}  // namespace manyrank::sim
