#pragma once

// NCCL moves raw memory, so a block keeps its values only between buffers of one layout.

#include <optional>
#include <string>

#include "clique.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// Whether a send and its receive keep their elements in the same order.
bool have_one_layout(const Call& send, const Call& receive);
// The layout of a send or a receive, in words. Empty if it is row-major.
std::string p2p_layout_name(const Call& call);

// Compares the layouts of the members' oldest collectives, which must agree in all else.
std::optional<sim::Finding> check_layouts(const sim::Engine& engine, const Clique& clique);

}  // namespace manyrank::fakecomm
