#pragma once

// A job hosted by the user's own process, for MANYRANK_DEVICES. This is C++ because a process's
// exit status is known only after Python has shut down.

#include <string>

#include "manyrank/sim/topology.h"

namespace manyrank {

// Starts the job and returns its address. `report_path` may be empty.
std::string host_until_exit(const sim::Topology& topology, double timeout, std::string report_path);

// Prints and writes the report. If it has a finding, ends the process with the report's status.
// Runs by itself on exit(), and does nothing in a process that is not the host.
void finish_hosting(int status);

}  // namespace manyrank
