#include "manyrank/options.h"

namespace manyrank {
namespace {

int fewest_nodes(int ranks) {
  int nodes = 1;
  while (ranks > 0 && (ranks % nodes != 0 || ranks / nodes > sim::kMaxDevicesPerNode)) ++nodes;
  return nodes;
}

}  // namespace

sim::Topology topology_for(const Options& options) {
  const int ranks = options.ranks;
  sim::Topology topology =
      sim::Topology::for_ranks(ranks, options.nodes != 0 ? options.nodes : fewest_nodes(ranks));
  topology.device_memory = options.device_memory;
  topology.poison = options.poison;
  options.profile.check();
  return topology;
}

}  // namespace manyrank
