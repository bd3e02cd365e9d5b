#pragma once

// What a C++ test asks of its job.

#include <cstdint>
#include <functional>

#include "manyrank/fakecomm/profile.h"
#include "manyrank/sim/controls.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/topology.h"

namespace manyrank {

using fakecomm::Order;
using fakecomm::Profile;
using sim::Controls;
using sim::Fault;
using sim::Finding;
using sim::FindingKind;
using sim::Report;

enum class Host : std::uint8_t {
  threads,
  fibers,     // all on one thread, for thousands of ranks; a rank must not block outside manyrank
  processes,  // forked, so that ranks share no memory and a crash is a finding
};

enum class On : std::uint8_t {
  cpu,
  gpu,  // all ranks, as threads, share one card; see docs/gpu.md
};

struct Options {
  int ranks = 2;
  int nodes = 0;  // 0 is as few as hold the ranks
  Host host = Host::threads;
  std::uint64_t device_memory = std::uint64_t{80} << 30U;
  bool poison = true;
  double timeout_seconds = 60;  // until a stall; 0 is never
  Profile profile = Profile::from_environment();
  Controls controls = Controls::from_environment();
  int explore = 0;  // if not 0, the job runs serially with that many seeds, up to its first error
  On on = controls.on_gpu ? On::gpu : On::cpu;
};

// Throws std::invalid_argument for options that make no sense.
sim::Topology topology_for(const Options& options);

// Calls `run` with the controls of each job that the options ask for, and writes the pictures of
// the last. Throws std::runtime_error if it cannot.
Report run_jobs(const Options& options, const std::function<Report(const Controls&)>& run);

}  // namespace manyrank
