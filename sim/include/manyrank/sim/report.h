#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

enum class FindingKind : std::uint8_t {
  collective_mismatch,
  p2p_mismatch,
  group_mismatch,
  deadlock,
  unsupported_overlap,
  invalid_buffer,
  duplicate_device,
  out_of_memory,
  rank_failed,
  stall,
  replica_divergence,
  parity_mismatch,
  not_comparable,
  stream_race,
  use_after_free,
  order_hazard,
  foreign_device,
  overflow,
  nothing_checked,
  invalid_call,
  internal_error,
  repeated_data,
  same_randomness,
  file_race,
  timeout,
  invalid_launch,
};

// The kind as users see it, such as "collective-mismatch".
std::string_view name_of(FindingKind kind);
std::span<const std::string_view> kind_names();
// Throws std::invalid_argument.
FindingKind kind_named(std::string_view name);

struct RankSite {
  int rank = 0;
  Site site;

  auto operator<=>(const RankSite&) const = default;
};

// A mistake in the user's program.
struct Finding {
  FindingKind kind{};
  std::vector<int> ranks;
  std::string message;  // a headline, what each rank did, and what to do about it
  std::vector<RankSite> sites;
  std::string traceback;  // for a stall, every rank's stack
  int world = 0;          // counted from 1, in a job that judges its worlds one by one
  std::string test;       // the id of the test that was running
};

// A failure of manyrank's own, as a finding. `error` says what went wrong.
Finding internal_error(std::string_view error);

// Thrown in a rank that manyrank cannot serve, through no fault of the program's.
class InternalError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a check outside the engine adds to a report.
struct Section {
  std::string key;
  std::string json;
  std::string text;
};

// In a dry run, a rank has needed a peer that does not run.
struct MissedRank {
  int rank = 0;
  int peer = 0;
  std::vector<int> group;  // of a send or a receive; empty if the peer is a collective's root
};

struct Report {
  int ranks = 0;
  std::vector<Finding> findings;  // the errors by world, each root cause first
  std::uint64_t checked_calls = 0;
  std::set<std::string> unchecked_groups;
  std::set<std::string> notices;
  bool interrupted = false;
  std::vector<Section> sections;
  std::vector<Finding> warnings;
  std::set<std::string> silenced;  // each as "KIND at SITE"
  std::string trace;               // if one was asked for, as Chrome's trace events
  std::set<int> killed_ranks;      // by a fault on demand
  std::set<int> unfinished_ranks;  // still running when the job ended
  bool lost_output = false;        // what the ranks printed could not be written; see `notices`
  bool over_real_nccl = false;     // so no call was seen, as the user has asked
  std::uint64_t gloo_calls = 0;    // checked too, beside `checked_calls`
  int worlds = 0;                  // in a job that judges them one by one
  std::set<std::string> excused;   // each as "KIND in TEST"
  std::vector<Finding> harmless_exits;  // with a status other than 0, that left no peer waiting
  bool is_dry_run = false;
  std::vector<int> running_ranks;  // as in Controls
  std::vector<MissedRank> missed_ranks;

  // The command has failed, as `message` says. A rank's exit is the better account, if there is
  // one.
  void add_failure(std::string message);

  // Adds the warnings of an earlier run that this one lacks, and what that run silenced.
  void keep_warnings_of(const Report& earlier, std::uint64_t earlier_seed);

  // 0 clean, 1 the program failed, 3 any other finding.
  [[nodiscard]] int exit_status() const;
  [[nodiscard]] std::string to_json() const;
  // The findings and a summary, for a terminal.
  [[nodiscard]] std::string to_text() const;
  // One page that needs nothing else. It quotes the source files that the findings name.
  [[nodiscard]] std::string to_html() const;
  // Writes those whose path is not empty. Returns a line for each that could not be written.
  [[nodiscard]] std::string write(const std::string& json_path, const std::string& trace_path,
                                  const std::string& html_path) const;
};

// Begins with the kind.
std::string to_text(const Finding& finding);

}  // namespace manyrank::sim
