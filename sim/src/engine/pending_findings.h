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
class PendingFindings {
 public:
  explicit PendingFindings(std::vector<Rule> rules) : rules_(std::move(rules)) {}

  // Makes it an error, a warning or nothing, as the rules say. True if it is an error.
  bool classify(Remark remark, Severity usual) {
    return is_closed_ || classify_even_if_closed(std::move(remark), usual);
  }
  // For what can be said only at the job's end, about the time before its verdict.
  bool classify_even_if_closed(Remark remark, Severity usual);
  // A mistake from which any other may have followed. If the rules leave it an error, the first
  // such remark replaces all other errors in the verdict.
  void add_root_cause(const Remark& remark);
  void add_error(Remark remark, bool by_signal = false);
  void add_error(Finding finding) { errors_.push_back({std::move(finding)}); }
  // The job has its verdict. What the ranks do from now on only follows from that.
  void close() { is_closed_ = true; }

  [[nodiscard]] bool has_errors() const { return !is_closed_ && !errors_.empty(); }
  // Root cause first.
  [[nodiscard]] std::vector<Finding> verdict() const;
  void add_warnings_to(Report& report) const;

  static Finding finding_of(const Remark& remark);
  using Key = std::tuple<FindingKind, std::string, std::vector<Site>>;
  static Key key_of(const Remark& remark);

 private:
  // A remark, and what it has taken from others.
  struct MergedRemark {
    Remark remark;
    std::map<int, int> rows_by_rank;

    void absorb(Remark other);
  };
  struct Error {
    std::variant<Finding, MergedRemark> content;
    bool by_signal = false;

    [[nodiscard]] FindingKind kind() const;
    [[nodiscard]] Finding finding() const;
  };

  std::vector<Rule> rules_;
  bool is_closed_ = false;
  std::optional<Finding> root_cause_;
  std::vector<Error> errors_;
  std::map<Key, std::size_t> index_of_;
  std::map<Key, MergedRemark> warnings_;
  std::set<std::pair<FindingKind, Site>> silenced_;
};

}  // namespace manyrank::sim
