#pragma once

#include <functional>
#include <memory>

#include "manyrank/sim/context.h"
#include "manyrank/sim/fabric.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {

// Where a rank sleeps until it has a reply. Threads and fibers each have their own kind.
class Doorbell {
 public:
  virtual ~Doorbell() = default;
  virtual void ring() = 0;
  // Returns once it has been rung since the last return, or after a moment.
  virtual void wait() = 0;
  // Lets other ranks run, for a rank that polls.
  virtual void give_way() = 0;
};

// Hosts the engine, behind a lock, for one rank on each device, all within this process. Whichever
// rank brings a request also does the work that it frees. Thread-safe.
class LocalJob {
 public:
  // With `stall_seconds` of 0 there is no watchdog.
  LocalJob(const Topology& topology, std::unique_ptr<Fabric> fabric, double stall_seconds,
           const Controls& controls = {});
  ~LocalJob();

  // The rank must post an Exit when it ends. With no doorbell, it sleeps as a thread does.
  Membership join(int rank, std::unique_ptr<Doorbell> doorbell = {});
  // For a rank that could not be started.
  void fail(int rank, std::string error);
  [[nodiscard]] Report report() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

using RankBody = std::function<void(Context& context, int rank)>;

// Runs `body` as one rank, in its turn, and tells the engine of an exception that leaves it. False
// if one did.
bool run_rank(Context& context, int rank, const RankBody& body);

// Calls `live` on a thread for each rank, and returns when all have ended.
void run_threads(LocalJob& job, int ranks, const std::function<void(int rank)>& live);

}  // namespace manyrank::sim
