#pragma once

#include <functional>
#include <optional>

#include "manyrank/sim/report.h"
#include "recording.h"

namespace manyrank::parity {

struct Divergence {
  Key key;
  std::int64_t step = 0;
  std::int64_t round = 0;
  sim::Finding finding;
};

// The first copies of one element that differ in any bit, among the keys that are `wanted`.
std::optional<Divergence> find_divergence(const Recording& run,
                                          const std::function<bool(const Key&)>& wanted);

// Whether the replicas among these pieces are equal.
bool replicas_agree(const std::vector<Piece>& pieces);

}  // namespace manyrank::parity
