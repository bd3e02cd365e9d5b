#pragma once

#include <span>

#include "manyrank/fakecomm/call.h"
#include "manyrank/fakecomm/profile.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// A call, and whose memory its buffers are in.
struct Party {
  sim::ContextId context{};
  const Call* call = nullptr;
  int node = 0;
};

// Carries out calls that have been matched and checked. The parties are in rank order, and
// `sequence` counts the communicator's collectives. Returns the ranks whose result has overflowed.
std::vector<int> move_collective(const sim::Engine& engine, std::span<const Party> parties,
                                 const Profile& profile, std::uint64_t sequence);
void move_pair(const sim::Engine& engine, Party sender, Party receiver);

}  // namespace manyrank::fakecomm
