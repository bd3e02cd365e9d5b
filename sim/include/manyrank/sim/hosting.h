#pragma once

// A job hosted by the user's own process, for MANYRANK_DEVICES.

#include <string>

#include "manyrank/sim/job_server.h"

namespace manyrank::sim {

// Starts the job and returns its address. `report_path` may be empty.
std::string host_until_exit(const ServerOptions& options, std::unique_ptr<Fabric> fabric,
                            std::string report_path);

// Prints and writes the report. If it has a finding, ends the process with the report's status.
// dropin/src/caller.cpp calls this on exit(). It does nothing in a process that is not the host.
void finish_hosting(int status);

}  // namespace manyrank::sim
