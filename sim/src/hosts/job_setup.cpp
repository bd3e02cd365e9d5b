#include "manyrank/sim/job_setup.h"

#include <cstdlib>
#include <utility>

#include "manyrank/sim/hosting.h"

namespace manyrank::sim {

ServerOptions server_options_for(const Settings& settings) {
  return {.topology = settings.topology,
          .stall_seconds = settings.timeout_seconds,
          .controls = settings.controls};
}

JobAddress address_of(std::string server, const Settings& settings) {
  return {.server = std::move(server),
          .devices = settings.topology.devices_per_node,
          .on_gpu = settings.controls.on_gpu};
}

JobAddress host_own_job(const Settings& settings, std::unique_ptr<Fabric> fabric) {
  ServerOptions options = server_options_for(settings);
  options.separates_worlds = true;
  JobAddress job =
      address_of(host_until_exit(options, std::move(fabric), settings.report), settings);
  // The other variables already say what the address says. They are left alone, because adding a
  // variable is a risk while the program's threads read the environment.
  setenv(variable::kJob, job.variables().at(variable::kJob).c_str(), 1);
  return job;
}

Exploration explore_seeds(std::uint64_t first, std::uint64_t count,
                          const std::function<Report(std::uint64_t seed)>& run) {
  Exploration result{run(first), first};
  for (std::uint64_t tried = 1; tried < count && result.report.findings.empty(); ++tried) {
    const Report earlier = std::exchange(result.report, run(result.last_seed + 1));
    result.report.keep_warnings_of(earlier, result.last_seed++);
  }
  return result;
}

}  // namespace manyrank::sim
