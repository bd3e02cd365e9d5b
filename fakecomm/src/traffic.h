#pragma once

// What a timeline says of a match: who sends how much to whom, and how long that takes.

#include <span>

#include "clique.h"
#include "manyrank/sim/match.h"

namespace manyrank::fakecomm {

// `calls` are the members', in rank order.
void add_collective_traffic(const Clique& clique, std::span<const Call* const> calls,
                            sim::Match& match);
void add_pair_traffic(const Member& sender, const Member& receiver, const Call& send,
                      sim::Match& match);

}  // namespace manyrank::fakecomm
