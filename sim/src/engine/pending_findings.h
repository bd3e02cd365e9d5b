#pragma once

#include <deque>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "engine/worlds.h"
#include "manyrank/sim/controls.h"
#include "manyrank/sim/match.h"

namespace manyrank::sim {

// The errors of one world that wait for its verdict, and its warnings.
//
// Ranks reach one bug at different moments. If the first to arrive ended the job, the finding
// would name other ranks in each run. So errors wait here until the other ranks have stopped too.
class PendingFindings {
 public:
  PendingFindings(const std::vector<Rule>& rules, const Worlds& worlds)
      : rules_(rules), worlds_(worlds) {}

  // Makes it an error, a warning or nothing, as the rules say. True if it is an error that ends
  // the world. It does not in a test that is excused, or that can fail while its ranks go on.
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
  // A rank has ended badly. That is an error only once it is seen to have left a peer waiting.
  void add_bad_end(Remark remark, bool by_signal) {
    bad_ends_.emplace_back(std::move(remark), by_signal);
  }
  // Those replace the other errors, if the first of these is a failure or a wait for them.
  void blame_bad_ends();
  // The first of those, with all ranks that have ended alike.
  [[nodiscard]] std::optional<Finding> first_bad_end() const;
  // The world has its verdict. What the ranks do from now on only follows from that.
  void close() { is_closed_ = true; }

  [[nodiscard]] bool has_errors() const { return !is_closed_ && !errors_.empty(); }
  // Root cause first.
  [[nodiscard]] std::vector<Finding> verdict() const;
  // Adds the findings that have not ended the world: all, or those of one run of a test.
  void add_others_to(Report& report, int world, std::optional<std::uint64_t> run) const;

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

  // A warning, or an error after which the world has gone on.
  struct Other {
    MergedRemark merged;
    TestTag test;
    Severity severity{};
  };

  const std::vector<Rule>& rules_;
  const Worlds& worlds_;
  bool is_closed_ = false;
  std::optional<Finding> root_cause_;
  std::vector<Error> errors_;
  std::map<Key, std::size_t> index_of_;
  std::vector<std::pair<Remark, bool>> bad_ends_;        // each with whether it was by a signal
  std::map<std::pair<std::string, Key>, Other> others_;  // by the test's id too
  std::set<std::pair<FindingKind, Site>> silenced_;
};

// The PendingFindings of each world.
class FindingsByWorld {
 public:
  FindingsByWorld(std::vector<Rule> rules, const Worlds& worlds)
      : rules_(std::move(rules)), worlds_(worlds) {}

  PendingFindings& operator[](WorldId id) {
    const auto index = static_cast<std::size_t>(id);
    while (all_.size() <= index) all_.emplace_back(rules_, worlds_);
    return all_[index];
  }
  PendingFindings& current() { return (*this)[worlds_.current()]; }
  // Puts the findings of all worlds before those that the report has, which have ended the job.
  // With `run`, only those of that run of a test.
  void add_to(Report& report, std::optional<std::uint64_t> run = {});

 private:
  std::vector<Rule> rules_;
  const Worlds& worlds_;
  std::deque<PendingFindings> all_;
};

}  // namespace manyrank::sim
