#pragma once

#include <optional>

#include "checks/wait_graph.h"
#include "engine/job_state.h"

namespace manyrank::sim {

// The finding for a job in which some rank provably waits forever, if this is one.
std::optional<Finding> find_deadlock(const JobState& job, WaitGraph::Assumptions assumptions);

// The watchdog's finding. Nothing if no transfer is unfinished: then the ranks merely compute.
std::optional<Finding> describe_stall(const JobState& job, double seconds, bool even_if_idle);

}  // namespace manyrank::sim
