#pragma once

// Settles whether a recorded run computes what a reference computes. docs/parity.md has the method.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "manyrank/parity/recorder.h"
#include "manyrank/sim/controls.h"
#include "manyrank/sim/report.h"

namespace manyrank::parity {

// The tensors of one phase. The figures are those of the one that came closest to its tolerance,
// relative to its norm.
struct Row {
  Phase phase{};
  std::int64_t tensors = 0;
  std::int64_t steps = 0;
  double difference = 0;
  double tolerance = 0;
  std::string where;
};

struct Verdict {
  std::vector<sim::Finding> findings;  // root cause first; none means parity
  std::vector<Row> rows;
  std::vector<std::string> in_the_noise;  // gradients that could be wrong by half and pass
  int reruns = 0;
  std::string reference;
  bool is_exact = false;  // no difference at all was allowed

  [[nodiscard]] bool passed() const { return findings.empty(); }
  // The table, and then the findings.
  [[nodiscard]] std::string to_text() const;
  // Puts the findings before the report's own, and adds the table.
  void add_to(sim::Report& report, const std::vector<sim::Rule>& rules = {}) const;
};

struct Reference {
  // Runs it, with a Recorder for the errand on each rank. Returns why it failed, or nothing.
  std::function<std::string(const Errand&)> run;
  std::string name = "one device";
  bool rank_by_rank = false;
};

// Runs the reference three times, and more often before it believes a mismatch. Its recordings go
// to `scratch`. With `cut_short`, the run may lack steps: it has failed.
Verdict check(const std::filesystem::path& run, const std::filesystem::path& scratch,
              const Reference& reference, bool cut_short = false);

// Whether each rank has the very bits that it has in the reference, which is called `name`. Before
// a difference is believed, `rerun` must record the run again, and get the same.
Verdict check_bits(const std::filesystem::path& run, const std::filesystem::path& reference,
                   const std::string& name, const std::function<std::filesystem::path()>& rerun);

// The largest gap between two recordings, in any element of any parameter after any step.
// Throws std::invalid_argument unless both have the same parameters and steps.
double largest_gap(const std::filesystem::path& run, const std::filesystem::path& reference);

}  // namespace manyrank::parity
