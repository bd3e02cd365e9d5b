#include "manyrank/dropin/invalid_calls.h"

#include <fmt/format.h>

#include <set>

#include "manyrank/sim/code_site.h"

namespace manyrank::dropin {
namespace {

// A loop that repeats a bad call must not keep the watchdog from seeing a stall.
struct Reported {
  std::mutex mutex;
  std::set<std::tuple<sim::SiteId, int, std::string>> calls;
};

void warn(Caller& caller, const sim::Site& where, std::string headline, std::string what,
          std::string advice) {
  Session& session = caller.session();
  const sim::SiteId site = session.context().intern(where);
  const int rank = session.rank().value_or(
      caller.named_rank >= 0 ? caller.named_rank : session.parts.get<JobRanks>().of(caller.device));
  auto& reported = session.parts.get<Reported>();
  if (const std::lock_guard lock(reported.mutex);
      !reported.calls.emplace(site, rank, headline).second) {
    return;
  }
  session.context().post(sim::Flag{sim::FindingKind::invalid_call,
                                   std::move(headline),
                                   {{site, std::move(what), rank}},
                                   std::move(advice),
                                   /*is_warning=*/true});
}

template <typename Report>
void if_in_a_job(const Caller& caller, const Report& report) noexcept {
  try {
    if (!caller.saw_abort) report();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no job to tell
  }
}

}  // namespace

void report_rejected_call(std::string_view function, std::string_view why) noexcept {
  Caller& caller = Caller::current();
  if_in_a_job(caller, [&] {
    warn(caller, caller.site(), fmt::format("{} returned an error, and did nothing", function),
         std::string(why), "If the program expects this error, silence invalid-call at this line.");
  });
}

void report_unexpected_exception(std::string_view function, std::string_view what) noexcept {
  Caller& caller = Caller::current();
  if_in_a_job(caller, [&] {
    // A real card's runtime fails for the program's own mistakes too, such as a bad kernel.
    if (caller.is_on_gpu()) return report_rejected_call(function, what);
    caller.session().fail(sim::FindingKind::internal_error, caller.named_rank,
                          fmt::format("{} failed: {}", function, what));
  });
}

void report_live_graph() noexcept {
  Caller& caller = Caller::current();
  if_in_a_job(caller, [&] {
    warn(caller, caller.site(), "real NCCL would wait here until a CUDA graph is destroyed",
         "ends a communicator whose calls a graph still holds",
         "Call cudaGraphExecDestroy and cudaGraphDestroy first.");
  });
}

void report_open_group(Caller& caller) noexcept {
  if (caller.open_group == nullptr) return;
  if_in_a_job(caller, [&] {
    warn(caller, sim::site_of_call(caller.open_group),
         "a group was never ended, so none of its calls was made",
         "ncclGroupStart has no ncclGroupEnd", "End the group on every path out of it.");
  });
}

}  // namespace manyrank::dropin
