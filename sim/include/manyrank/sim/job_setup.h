#pragma once

// From settings to running jobs. C++ programs and the Python package share these steps.

#include <cstdint>
#include <functional>
#include <memory>

#include "manyrank/sim/job_address.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/settings.h"

namespace manyrank::sim {

// The fields that do not follow from the settings keep their defaults.
ServerOptions server_options_for(const Settings& settings);

// The address for the processes of the first node.
JobAddress address_of(std::string server, const Settings& settings);

// Hosts the job of Settings::for_own_job() until this process exits, and sets MANYRANK_JOB, so
// that the process's children join the job too.
JobAddress host_own_job(const Settings& settings, std::unique_ptr<Fabric> fabric);

struct Exploration {
  Report report;  // of the last run, with the warnings of all runs
  std::uint64_t last_seed = 0;
};

// Calls `run` with `count` seeds from `first` on, and stops after a run that finds an error.
// There is always one run, even if `count` is 0.
Exploration explore_seeds(std::uint64_t first, std::uint64_t count,
                          const std::function<Report(std::uint64_t seed)>& run);

}  // namespace manyrank::sim
