#pragma once

#include <span>

#include "manyrank/fakecomm/call.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// A call, and whose memory its buffers are in.
struct Party {
  sim::ContextId context{};
  const Call* call = nullptr;
};

// Carries out calls that have been matched and checked. The parties are in rank order.
void move_collective(const sim::Engine& engine, std::span<const Party> parties);
void move_pair(const sim::Engine& engine, Party sender, Party receiver);

}  // namespace manyrank::fakecomm
