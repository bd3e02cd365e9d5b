#pragma once

// Holds every tensor of a run against its counterpart.

#include "comparable.h"
#include "manyrank/parity/check.h"

namespace manyrank::parity {

struct Mismatch {
  Key key;
  std::int64_t step = 0;
  std::int64_t round = 0;  // of the reference
  int reruns = 0;          // that reached it
  bool is_plain = false;   // no rounding looks like this, so more reruns would change nothing
  bool shards_are_scaled = false;
  sim::Finding finding;  // not-comparable, if the runs had a reason to differ
};

struct Comparison {
  std::optional<Mismatch> mismatch;  // the first
  // Why agreement proves nothing, if it does not.
  std::optional<sim::Finding> doubt;
  std::vector<Row> rows;
  std::vector<std::string> in_the_noise;
};

Comparison compare(const Pair& pair, const Counterparts& counterparts,
                   const std::vector<Recording>& reruns);

}  // namespace manyrank::parity
