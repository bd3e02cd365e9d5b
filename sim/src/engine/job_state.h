#pragma once

#include <memory>

#include "engine/context_table.h"
#include "engine/held_threads.h"
#include "engine/recovery.h"
#include "engine/transfer_graph.h"
#include "engine/worlds.h"

namespace manyrank::sim {

// What is known of a job at this moment. The engine's parts change it, and checks read it.
struct JobState {
  JobState(Engine& engine, std::unique_ptr<Fabric> fabric, int launched, Controls given,
           std::function<Site(const Site&)> source_line)
      : engine(&engine),
        fabric(std::move(fabric)),
        controls(std::move(given)),
        report{.ranks = launched},
        contexts(launched, std::move(source_line)),
        worlds(contexts, report),
        held(contexts, transfers, worlds),
        recovery(controls.fault_list(), contexts, report) {}

  [[nodiscard]] bool is_over() const { return !report.findings.empty(); }
  // For the current world.
  [[nodiscard]] bool has_verdict() const {
    return is_over() || worlds.has_failed(worlds.current());
  }

  Engine* engine;  // for the fabric, which answers through it
  std::unique_ptr<Fabric> fabric;
  Controls controls;
  Report report;
  ContextTable contexts;
  Worlds worlds;
  TransferGraph transfers;
  HeldThreads held;
  Recovery recovery;
  int pauses = 0;  // threads that a debugger has taken
};

}  // namespace manyrank::sim
