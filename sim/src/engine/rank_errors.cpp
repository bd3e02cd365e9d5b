#include "engine/rank_errors.h"

#include <fmt/format.h>

#include "manyrank/sim/os.h"

namespace manyrank::sim {
namespace {

Remark exception_remark(int rank, Fail failure) {
  Remark remark{failure.kind,
                " failed",
                {{rank, std::move(failure.site), std::move(failure.error)}},
                "Fix this error first; what other ranks did next follows from it."};
  remark.traceback = std::move(failure.traceback);
  if (failure.kind == FindingKind::invalid_buffer) {
    remark.headline = " passes a bad buffer";
    remark.plural = " pass bad buffers";
    remark.advice = "Pass memory of the communicator's device, large enough for the count.";
  } else if (failure.kind == FindingKind::out_of_memory) {
    remark.headline = " ran out of memory";
    remark.advice = "Use less device memory, or raise the cap with --memory.";
  }
  return remark;
}

Remark exit_remark(int rank, const Site& last, Exit exit) {
  Remark remark{FindingKind::rank_failed,
                " died without exiting: it crashed or was killed",
                {{rank, last, last.known() ? "its last NCCL call" : "made no NCCL call"}},
                "Find out why this rank ended; what other ranks did follows from it."};
  if (exit.cause == Exit::Cause::status)
    remark.headline = fmt::format(" exited with status {}", exit.number);
  if (exit.cause == Exit::Cause::signal) {
    remark.headline = " was killed by " + os::signal_name(exit.number);
    remark.plural = " were killed by " + os::signal_name(exit.number);
  }
  return remark;
}

}  // namespace

void RankErrors::flag(ContextId id, Flag flag) {
  // This tells of a rank's early exit, and a test judges those itself.
  if (flag.kind == FindingKind::nothing_checked && job_.contexts[id].test) return;
  Remark remark{flag.kind, std::move(flag.headline), {}, std::move(flag.advice)};
  for (Flag::Row& row : flag.rows) {
    const int rank = row.rank >= 0 ? row.rank : std::max(job_.contexts[id].rank, 0);
    remark.rows.push_back({rank, job_.contexts.site(id, row.site), std::move(row.what)});
  }
  if (findings_.current().classify(std::move(remark),
                                   flag.is_warning ? Severity::warning : Severity::error)) {
    job_.contexts.set_state(id, RankState::halted);
  }
}

void RankErrors::fail(ContextId id, Fail failure) {
  if (failure.kind == FindingKind::internal_error) {
    Finding finding = internal_error(failure.error);
    finding.traceback = std::move(failure.traceback);
    return verdict_.end_job_with({std::move(finding)});
  }
  if (failure.kind == FindingKind::invalid_launch) return reject_launch(std::move(failure));
  const int rank = failure.rank >= 0 ? failure.rank : job_.contexts[id].rank;
  if (job_.has_verdict() || rank < 0 || job_.recovery.may_fail(id)) return;
  failure.site = job_.contexts.source_line(failure.site);
  Remark remark = exception_remark(rank, std::move(failure));
  if (job_.recovery.leave_to_launcher(id, remark)) return;
  const std::optional<Test>& test = job_.contexts[id].test;
  if (test && !test->runs_here && remark.kind != FindingKind::invalid_buffer) {
    return defer(id, std::move(remark), /*by_signal=*/false);
  }
  job_.contexts.set_state(id, RankState::halted);
  if (!findings_.current().has_errors()) begun_with_exception_.insert(job_.worlds.current());
  findings_.current().add_error(std::move(remark));
}

// Each of a launch's processes may report its mistake, and none of them is a rank yet.
void RankErrors::reject_launch(Fail mistake) {
  Finding finding{.kind = mistake.kind, .message = std::move(mistake.error)};
  if (mistake.site.known()) finding.sites.push_back({0, mistake.site});
  const Severity usual = mistake.is_warning ? Severity::warning : Severity::error;
  std::vector<Finding>& warnings = job_.report.warnings;
  switch (severity_under(job_.controls.rules(), finding.kind, usual, {mistake.site})) {
    case Severity::silent:
      job_.report.silenced.emplace(name_of(finding.kind));
      break;
    case Severity::warning:
      if (std::ranges::count(warnings, finding.message, &Finding::message) == 0)
        warnings.push_back(std::move(finding));
      break;
    case Severity::error:
      verdict_.end_job_with({std::move(finding)});
      break;
  }
}

void RankErrors::defer(ContextId id, Remark remark, bool by_signal) {
  job_.recovery.excuse(id);
  findings_.current().add_bad_end(std::move(remark), by_signal);
}

void RankErrors::exit(ContextId id, Exit exit) {
  const bool is_rank = job_.contexts[id].rank >= 0;
  const bool was_halted = job_.contexts[id].state == RankState::halted;
  const bool succeeded = exit.cause == Exit::Cause::status && exit.number == 0;
  job_.contexts.set_state(id, RankState::finished);
  job_.held.forget(id);
  if (is_rank && !succeeded && job_.recovery.may_fail(id)) job_.recovery.excuse(id);

  const bool is_judged = is_rank && !was_halted && !job_.recovery.is_excused(id);
  checks_.publish(event::Exited{id, is_judged && succeeded});
  if (is_judged && !succeeded) report_bad_exit(id, exit);
}

void RankErrors::report_bad_exit(ContextId id, Exit exit) {
  const bool by_signal = exit.cause == Exit::Cause::signal;
  // The peers of a killed rank can raise, and so end the job, before its death is known.
  const WorldId world = job_.worlds.current();
  const bool is_late_cause =
      job_.has_verdict() && by_signal && begun_with_exception_.erase(world) != 0;
  if (job_.is_over() && !is_late_cause) return;

  const ContextTable::Record& context = job_.contexts[id];
  Remark remark = exit_remark(context.rank, job_.contexts.site(id, context.last_site), exit);
  if (world != Worlds::kCommand && job_.contexts.is_launched(id)) {
    findings_[Worlds::kCommand].add_bad_end(remark, by_signal);
  }
  if (job_.has_verdict() && !is_late_cause) return;
  if (is_late_cause) {
    std::vector<Finding>& verdict =
        world == Worlds::kCommand ? job_.report.findings : job_.worlds[world].verdict;
    return void(verdict.insert(verdict.begin(), PendingFindings::finding_of(remark)));
  }
  if (job_.recovery.leave_to_launcher(id, remark)) return;
  // Test harnesses skip by exit status, and end their workers with a signal.
  if (world != Worlds::kCommand && (exit.cause == Exit::Cause::status || context.test)) {
    return defer(id, std::move(remark), by_signal);
  }
  findings_.current().add_error(std::move(remark), by_signal);
}

}  // namespace manyrank::sim
