#pragma once

// The parts of the engine that only watch, or only choose.

#include <random>

#include "checks/device_claims.h"
#include "checks/group_log.h"
#include "checks/history.h"
#include "checks/order_check.h"
#include "engine/fault_plan.h"
#include "engine/pending_findings.h"
#include "manyrank/sim/engine.h"
#include "report/timeline.h"

namespace manyrank::sim {

struct Engine::Checks {
  Checks(const Controls& controls, bool gathers)
      : gathers(gathers && !controls.serial),
        serial(controls.serial),
        draws(controls.seed),
        findings(controls.rules()),
        faults(controls.fault_list()) {
    if (controls.wants_timeline()) timeline.emplace();
  }

  bool gathers;  // whether an error waits for the other ranks; see PendingFindings
  bool serial;
  std::mt19937_64 draws;

  PendingFindings findings;
  FaultPlan faults;
  std::set<std::string> failed_attempts;
  History history;
  OrderCheck order;
  GroupLog groups;
  DeviceClaims devices;
  std::map<PendingFindings::Key, std::map<ContextId, Remark>>
      overflows;  // that no scaler has seen yet
  std::optional<Timeline> timeline;
};

}  // namespace manyrank::sim
