#pragma once

// Tells the engine of calls that have been carried out.

#include <span>

#include "clique.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// The collective is still each member's oldest. `overflowed` are the members whose result has.
void announce_collective(sim::Engine& engine, const Clique& clique,
                         std::span<const int> overflowed);
void announce_pair(sim::Engine& engine, const Clique& clique, int from, const Posted& send, int to,
                   const Posted& receive);
// For a send or a receive whose peer is absent.
void announce_answer(sim::Engine& engine, const Endpoint& endpoint, const Posted& posted);

}  // namespace manyrank::fakecomm
