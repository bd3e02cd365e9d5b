#pragma once

// What the user asks of a job beyond its devices. docs/usage.md explains each.

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "manyrank/sim/report.h"

namespace manyrank::sim {

enum class Severity : std::uint8_t { silent, warning, error };

// "KIND", "KIND@FILE" or "KIND@FILE:LINE". The kind may be "warnings", and the file is a pattern
// for the end of a path.
struct Rule {
  Severity severity{};
  std::string kind;
  std::string file;
  int line = 0;

  [[nodiscard]] bool applies_to(FindingKind found, Severity usual,
                                const std::vector<Site>& sites) const;
};

// "KIND:rank=R:at=K".
struct Fault {
  enum class Kind : std::uint8_t {
    kill,        // the rank dies instead of making its K-th NCCL call
    oom,         // its K-th allocation fails
    comm_error,  // the communicator of its K-th NCCL call fails
  };

  Kind kind{};
  int rank = 0;  // in a request, -1 is the sender
  std::uint64_t at = 1;

  // Throws std::invalid_argument.
  static Kind kind_named(std::string_view name);
  // As a clause: "rank 1 was killed on demand at its NCCL call 3".
  [[nodiscard]] std::string describe() const;
  bool operator==(const Fault&) const = default;
};

struct Controls {
  // Rules and faults, each a list with commas.
  std::string silence;
  std::string warn;
  std::string fatal;
  std::string faults;

  bool serial = false;  // one rank runs at a time, in an order drawn from `seed`
  std::uint64_t seed = 0;

  // Files to write.
  std::string trace;
  std::string html;

  bool on_gpu = false;  // every device is the one physical card

  bool dry_run = false;
  std::int64_t memory_margin = -1;  // for what is not counted; negative for the default
  // If a dry run has not all ranks, those that it has, in order.
  std::vector<int> running_ranks;
  bool may_add_ranks = false;  // the job ends if it misses one, and its host starts it again

  // These throw std::invalid_argument, naming the value at fault.
  static Controls from_environment();
  void check(int ranks) const;
  // The most specific come last.
  [[nodiscard]] std::vector<Rule> rules() const;
  [[nodiscard]] std::vector<Fault> fault_list() const;

  // For a run that only serves as a reference.
  [[nodiscard]] Controls rules_only() const {
    return {.silence = silence, .warn = warn, .fatal = fatal, .on_gpu = on_gpu};
  }
  [[nodiscard]] bool runs(int rank) const {
    return running_ranks.empty() || std::ranges::binary_search(running_ranks, rank);
  }
  [[nodiscard]] bool wants_timeline() const { return !trace.empty() || !html.empty(); }
  static auto fields(auto& self) {
    return std::tie(self.silence, self.warn, self.fatal, self.faults, self.serial, self.seed,
                    self.trace, self.html, self.on_gpu, self.dry_run, self.memory_margin,
                    self.running_ranks, self.may_add_ranks);
  }
};

// What the last rule that applies makes of a finding.
Severity severity_under(const std::vector<Rule>& rules, FindingKind kind, Severity usual,
                        const std::vector<Site>& sites);

}  // namespace manyrank::sim
