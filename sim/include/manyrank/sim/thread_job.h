#pragma once

#include <functional>
#include <memory>

#include "manyrank/sim/context.h"
#include "manyrank/sim/fabric.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

using RankBody = std::function<void(Context& context, int rank)>;

// Runs `body` on one thread for each device of the topology and returns when all have ended.
// An exception that leaves `body` becomes a finding.
Report run_threads(const Topology& topology, std::unique_ptr<Fabric> fabric, const RankBody& body);

// Runs `body` as one rank and tells the engine of an exception that leaves it. False if one did.
bool run_rank(Context& context, int rank, const RankBody& body);

}  // namespace manyrank::sim
