#pragma once

#include <memory>
#include <optional>
#include <string>

#include "manyrank/sim/fabric.h"
#include "manyrank/sim/link.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

struct ServerOptions {
  Topology topology;
  int seats = 0;  // see Engine
  // Whether a finding wakes the held ranks with JobAborted. If not, the owner must end them.
  bool release_ranks = true;
  double stall_seconds = 600;  // PyTorch's own timeout for NCCL; 0 turns the watchdog off
  Controls controls;
  bool stalls_when_idle = false;  // also if no call is unfinished
  bool separates_worlds = false;  // see Engine::separate_worlds
};

// Hosts the engine for ranks that are processes. They reach it over a local socket, and it
// reaches their device memory, which is shared memory. Thread-safe.
class JobServer {
 public:
  // Listens at once but has no thread until start(), so ranks can be forked in between.
  JobServer(const ServerOptions& options, std::unique_ptr<Fabric> fabric);
  ~JobServer();

  void start();
  // Reads what has arrived, stops serving and returns the final report.
  Report stop();

  [[nodiscard]] const std::string& address() const;
  // A descriptor that becomes readable when a finding has ended the job.
  [[nodiscard]] int verdict_fd() const;
  [[nodiscard]] bool has_verdict() const;
  // Whether a rank is running its exit handlers. A finding always wakes such a rank.
  [[nodiscard]] bool has_exiting_ranks() const;
  [[nodiscard]] Report report() const;
  // The calls that have been checked, and the most bytes that a device has reserved now.
  [[nodiscard]] std::pair<std::uint64_t, std::int64_t> progress() const;
  // The owner, as their parent, says how the seated ranks end.
  void rank_exited(int seat, Exit exit);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Joins the job at `address` from this process, as a rank that the host started or as a guest.
Membership join_job(const std::string& address, int node, std::optional<int> seat);

// Ends that job with `internal-error`, from a process that may have failed to join it. Returns once
// the engine has the error, so that the exit of this process cannot overtake it.
void report_internal_error(const std::string& address, std::string error, std::string traceback);

// Likewise for `invalid-launch`, which a launcher or a rank has seen before the ranks could meet.
// `site` may be unknown. Under the job's rules it may be no error, and then the job goes on.
void report_invalid_launch(const std::string& address, std::string message, Site site,
                           bool is_warning);

}  // namespace manyrank::sim
