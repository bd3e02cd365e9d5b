#pragma once

// An all-reduce, a reduce or a reduce-scatter, carried out by its plan.

#include <span>

#include "manyrank/fakecomm/plan.h"
#include "manyrank/sim/card.h"
#include "party.h"

namespace manyrank::fakecomm {

// Returns the ranks whose result has overflowed.
std::vector<int> reduce_on_host(std::span<const Party> parties, const Plan& plan);
// One launch, unless the blocks of a reduce-scatter lie apart. Throws UnsupportedOrder.
void reduce_on_card(sim::CardShare& share, std::span<const Party> parties, const Plan& plan);

}  // namespace manyrank::fakecomm
