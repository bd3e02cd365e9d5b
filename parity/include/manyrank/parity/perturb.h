#pragma once

#include <cstdint>
#include <span>

#include "manyrank/kernels/types.h"

namespace manyrank::parity {

// Moves the results of an op as far as summing its `terms` terms in another order could: by
// sqrt(terms) roundings, or by one in a narrow type, whose sums are kept in float32.
//
// The pattern depends only on `op`, `rerun` and the position, so replicas and recomputations stay
// equal. Reruns 1 and 2 move in opposite ways, as do 3 and 4 and so on: if rounding can tip a ReLU
// or a top-k, one of the two does. Small integers stay, since they may be counts.
void perturb(std::span<std::byte> values, kernels::DataType type, std::int64_t terms,
             std::uint64_t op, int rerun);

}  // namespace manyrank::parity
