#include "manyrank/options.h"

#include "manyrank/fakecomm/nccl_log.h"
#include "manyrank/kernels/launch.h"
#include "manyrank/sim/job_setup.h"
#include "manyrank/sim/output_files.h"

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
  if (options.on == On::gpu &&
      (options.host != Host::threads || ranks > kernels::Launch::kMaxRanks ||
       options.profile.order == Order::exact || !options.profile.like.empty())) {
    throw std::invalid_argument(
        "on the GPU, ranks are at most 64 threads, and no order is exact or follows a log");
  }
  if (!options.profile.like.empty()) fakecomm::read_nccl_log(options.profile.like);
  return topology;
}

Report run_jobs(const Options& options, const std::function<Report(const Controls&)>& run) {
  if (options.explore < 0)
    throw std::invalid_argument("the number of seeds to explore is negative");
  Controls controls = options.controls;
  controls.check(options.ranks);
  controls.on_gpu = options.on == On::gpu;
  controls.serial |= options.explore != 0;
  sim::claim({.trace = controls.trace, .html = controls.html});
  auto [report, last_seed] =
      sim::explore_seeds(controls.seed, options.explore, [&](std::uint64_t seed) {
        controls.seed = seed;
        return run(controls);
      });
  if (controls.serial && !report.findings.empty()) {
    report.notices.insert("to replay this order, set MANYRANK_SERIAL=1 MANYRANK_SEED=" +
                          std::to_string(last_seed));
  }
  if (const std::string errors = report.write("", controls.trace, controls.html); !errors.empty()) {
    throw std::runtime_error(errors + report.to_text());
  }
  return report;
}

}  // namespace manyrank
