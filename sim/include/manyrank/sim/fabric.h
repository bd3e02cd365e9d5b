#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manyrank/sim/ids.h"
#include "manyrank/sim/report.h"
#include "manyrank/sim/request.h"

namespace manyrank::sim {

class Engine;

// Something a started transfer lacks: a call from `rank`.
struct Need {
  int rank = 0;
  std::optional<ContextId> context;  // unless nobody has appeared as that rank yet
  std::optional<LaneId> lane;        // where that context would queue the call
};

// One unfinished call of a started transfer.
struct StuckCall {
  std::string what;
  SiteId site{};
  std::vector<Need> needs;
  int rank = -1;           // if not the context's own: one thread may drive several ranks
  bool needs_any = false;  // one of its needs is enough
  bool may_raise = false;  // a real library would end its wait with an error that can be caught
};

// What lies between the devices. The engine decides when a transfer may start; the fabric knows
// what it means, matches it with its partners and moves the data. Called by one thread at a time.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // The fabric answers with Engine::finish or Engine::report, now or in a later start(). The
  // request stays valid while the transfer is unfinished, and at least until this call returns.
  virtual void start(Engine& engine, TransferId transfer, const Submit& request) = 0;
  // Whether start() can read Submit::object in place of a payload. It may then point into the
  // request until the transfer has finished.
  [[nodiscard]] virtual bool takes_objects() const { return false; }
  // Forgets a started transfer.
  virtual void cancel(TransferId transfer) = 0;
  // That member fails. Each call that needs it, now or later, gets Engine::mark_broken.
  virtual void sever(Engine& /*engine*/, ContextId /*context*/, LaneId /*lane*/) {}

  [[nodiscard]] virtual std::vector<StuckCall> explain(const Engine& engine,
                                                       TransferId transfer) const = 0;
  // Asked when the job is stuck: a mistake among half-matched calls, which says more than
  // "deadlock" would.
  [[nodiscard]] virtual std::optional<Finding> diagnose(const Engine& engine) const = 0;
  // Adds what it has to say of the whole job.
  virtual void add_to(Report& /*report*/) const {}
};

}  // namespace manyrank::sim
