#pragma once

#include "engine/rank_errors.h"
#include "engine/timeouts.h"
#include "engine/world_changes.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {

// A visitor that hands one context's request to the part of the engine that it concerns. It may
// take the request's contents.
struct RequestRouter {
  ContextId id;
  JobState& job;
  Checks& checks;
  Scheduler& scheduler;
  RankErrors& errors;
  WorldChanges& worlds;
  Timeouts& timeouts;

  void operator()(Submit& request) const { scheduler.submit(id, request); }
  void operator()(Cancel request) const { scheduler.cancel(id, request.lane); }
  void operator()(Await& request) const {
    timeouts.expect(request.limit.seconds);
    job.held.add(id, request);
  }
  void operator()(LimitLane request) const { timeouts.limit(id, request); }
  void operator()(Withdraw request) const { job.held.withdraw(id, request.id); }

  void operator()(Flag& request) const { errors.flag(id, std::move(request)); }
  void operator()(Fail& request) const { errors.fail(id, std::move(request)); }
  void operator()(Exit request) const {
    errors.exit(id, request);
    scheduler.end_waits_that_raise(id);
    worlds.note_exit(id);
  }

  void operator()(DefineSite& request) const {
    job.contexts[id].sites.push_back(std::move(request.site));
  }
  void operator()(CountThread request) const { job.contexts[id].threads += request.change; }
  void operator()(const Identify& request) const { worlds.identify(id, request); }
  void operator()(const LeaveWorld& request) const { worlds.leave(id, request.world); }

  void operator()(const DeclareGroup& request) const {
    checks.publish(event::GroupDeclared{id, request});
  }
  void operator()(const UseDevice& request) const { worlds.note_device(id, request); }
  void operator()(const UseFile& request) const {
    checks.publish(event::HostWaited{id, request.waited});
    checks.publish(event::FileUsed{id, request});
  }
  void operator()(CheckFinite /*request*/) const { checks.publish(event::FiniteChecked{id}); }
  void operator()(AddSpans& request) const { checks.publish(event::SpansAdded{id, request}); }
  void operator()(const NoteTrail& request) const {
    checks.publish(event::TrailNoted{id, request});
  }
  void operator()(const UseStore& request) const {
    checks.publish(event::HostWaited{id, request.waited});
    if (request.writes) return checks.publish(event::HostSignalled{id, request.channel});
    checks.publish(event::HostAwaited{id, request.channel});
  }
  void operator()(const NoteTraining& request) const {
    checks.publish(event::TrainingNoted{id, request.note});
  }
  void operator()(const NoteMemory& request) const {
    checks.publish(event::MemoryNoted{id, request.use});
  }

  void operator()(ExpectFault request) const { job.recovery.expect(id, request.fault); }
  void operator()(const ReachFaultPoint& request) const {
    if (!job.recovery.reach(id, request)) return;
    job.held.note_fault_fired(id);
    checks.publish(event::FaultFired{id, request.fault.kind});
  }
  void operator()(Restartable& request) const {
    job.recovery.note_attempt(id, std::move(request.attempt));
  }

  void operator()(Notice& request) const {
    const std::string line = name_site(job.contexts.site(id, request.site));
    job.report.notices.insert(line.empty() ? std::move(request.text) : line + " " + request.text);
  }
  void operator()(NoteUnchecked& request) const {
    job.report.unchecked_groups.insert(std::move(request.group));
  }
  void operator()(Pause request) const { job.pauses += request.change; }

  // Only hosts read these.
  void operator()(NoteWork /*request*/) const {}
  void operator()(OfferStack /*request*/) const {}
  void operator()(BeginExit /*request*/) const {}
};

}  // namespace manyrank::sim
