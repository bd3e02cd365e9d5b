#include "manyrank/run.h"

#include "hosts.h"
#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/dropin/session.h"
#include "manyrank/fakecomm/network.h"

namespace manyrank {

Report run(const Options& options, const std::function<void(Rank&)>& body) {
  const int ranks = options.ranks;
  const sim::Topology topology = topology_for(options);

  const Life live = [&](sim::Membership membership, int index) {
    dropin::Session session(std::move(membership), options.profile, index);
    dropin::Caller caller{.rank_session = &session, .device = index % topology.devices_per_node};
    dropin::Caller* const outer = dropin::Caller::exchange(&caller);
    if (options.host == Host::processes)
      sim::os::write_stack_on_signal(session.context().offer_stack());
    if (options.host == Host::threads) session.context().offer_stack();
    const bool passed = sim::run_rank(session.context(), index, [&](sim::Context&, int) {
      Rank rank(session, index, ranks, {"manyrank world "});
      body(rank);
    });
    dropin::report_open_group(caller);
    session.context().post(sim::Exit{.number = passed ? 0 : 1});
    dropin::Caller::exchange(outer);
    return passed;
  };

  return run_jobs(options, [&](const Controls& controls) {
    if (options.host == Host::processes) {
      return run_processes({.topology = topology,
                            .seats = ranks,
                            .stall_seconds = options.timeout_seconds,
                            .controls = controls},
                           live);
    }
    sim::LocalJob job(topology, fakecomm::make_network(), options.timeout_seconds, controls);
    if (options.host == Host::fibers) {
      run_fibers(job, ranks, live);
    } else {
      sim::run_threads(job, ranks, [&](int rank) { live(job.join(rank), rank); });
    }
    return job.report();
  });
}

}  // namespace manyrank
