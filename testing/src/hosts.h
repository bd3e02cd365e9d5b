#pragma once

#include <functional>

#include "manyrank/sim/job_server.h"
#include "manyrank/sim/local_job.h"

namespace manyrank {

// The whole life of one rank, given its place in the job. False if it failed.
using Life = std::function<bool(sim::Membership membership, int rank)>;

void run_fibers(sim::LocalJob& job, int ranks, const Life& live);
sim::Report run_processes(const sim::ServerOptions& options, const Life& live);

}  // namespace manyrank
