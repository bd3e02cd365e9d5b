#pragma once

#include "api.h"
#include "manyrank/sim/graph.h"

namespace manyrank::cuda {

// The program's handle for a graph, which lasts until cudaGraphDestroy.
cudaGraph_t add_graph(Session& session, std::shared_ptr<sim::Graph> graph);

}  // namespace manyrank::cuda
