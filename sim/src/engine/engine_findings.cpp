// How the engine feeds its checks, and comes to a verdict.

#include <fmt/format.h>

#include <algorithm>

#include "checks/deadlock.h"
#include "engine/checks.h"
#include "manyrank/sim/explanation.h"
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

Remark exit_remark(const ContextState& context, Exit exit) {
  const Site& last = context.sites.at(static_cast<std::size_t>(context.last_site));
  Remark remark{FindingKind::rank_failed,
                " died without exiting: it crashed or was killed",
                {{context.rank, last, last.known() ? "its last NCCL call" : "made no NCCL call"}},
                "Find out why this rank ended; what other ranks did follows from it."};
  if (exit.cause == Exit::Cause::status)
    remark.headline = fmt::format(" exited with status {}", exit.number);
  if (exit.cause == Exit::Cause::signal) {
    remark.headline = " was killed by " + os::signal_name(exit.number);
    remark.plural = " were killed by " + os::signal_name(exit.number);
  }
  return remark;
}

Remark hazard_remark(const Engine& engine, const OrderCheck::Hazard& hazard) {
  Remark remark{FindingKind::order_hazard,
                "these calls finish only if a GPU runs them at the same time",
                {},
                "Make the calls in one order on all ranks, also on different communicators, and "
                "batch sends and receives that must run together."};
  for (const auto& [role, is_later] : hazard) {
    const Match::Party& party = role.party();
    remark.rows.push_back({party.rank, engine.site(party.transfer.context, party.site),
                           (is_later ? "then:  " : "first: ") + role.what()});
  }
  return remark;
}

bool needs_history(FindingKind kind) {
  using enum FindingKind;
  return kind == collective_mismatch || kind == p2p_mismatch || kind == deadlock || kind == stall;
}

}  // namespace

void Engine::report(Finding finding) {
  if (aborted()) return;
  checks_->findings.add_error(std::move(finding));
  if (!checks_->gathers) decide();
}

void Engine::report(Remark remark) {
  if (aborted()) return;
  checks_->findings.add_error(std::move(remark));
  if (!checks_->gathers) decide();
}

bool Engine::weigh(Remark remark, Severity usual) {
  if (aborted()) return true;
  const bool is_error = checks_->findings.classify(std::move(remark), usual);
  if (is_error && !checks_->gathers) decide();
  return is_error;
}

void Engine::weigh_all(std::vector<Remark> remarks, Severity usual) {
  for (Remark& remark : remarks) weigh(std::move(remark), usual);
}

bool Engine::has_suspects() const { return !aborted() && checks_->findings.has_errors(); }

void Engine::decide() {
  if (!has_suspects()) return;
  std::vector<Finding> findings = checks_->findings.verdict();
  // Groups that differ can lead to any other finding, before all ranks have created theirs.
  weigh_groups(checks_->groups.close());
  if (group_mismatch_) findings = {*group_mismatch_};
  const FindingKind kind = findings.front().kind;
  if (needs_history(kind)) checks_->history.explain(*this, findings.front());
  const bool may_follow = kind == FindingKind::deadlock || kind == FindingKind::stall ||
                          kind == FindingKind::rank_failed;
  if (const auto& cause = checks_->faults.cause(); cause && may_follow && !is_concluded_) {
    findings.insert(findings.begin(), PendingFindings::finding_of(*cause));
  }
  end_with(std::move(findings));
}

void Engine::give_up(const std::exception& error) {
  if (!aborted()) end_with({internal_error(fmt::format("the engine failed: {}", error.what()))});
}

void Engine::end_with(std::vector<Finding> findings) {
  report_.findings = std::move(findings);
  for (std::size_t id = 0; id < contexts_.size(); ++id) refresh(static_cast<ContextId>(id));
}

void Engine::look_for_deadlock(bool trust_bystanders) {
  if (aborted() || has_suspects()) return decide();
  // A launcher gets time to end the survivors of a fault, and to start them again.
  if (trust_bystanders && admits_newcomers() && checks_->faults.cause()) return;
  if (auto finding = find_deadlock(*this, {.bystanders_act = trust_bystanders})) report(*finding);
  decide();
}

void Engine::settle() { look_for_deadlock(/*trust_bystanders=*/false); }

void Engine::settle(const std::set<ContextId>& active) {
  if (aborted() || has_suspects()) return;
  if (auto finding = find_deadlock(*this, {.active = &active})) report(*finding);
  decide();
}

void Engine::declare_stall(double seconds, bool even_if_idle) {
  if (aborted()) return;
  if (auto finding = describe_stall(*this, seconds, even_if_idle)) report(*finding);
  decide();
}

void Engine::add_stacks(std::string stacks) {
  report_.findings.back().traceback = std::move(stacks);
}

void Engine::conclude() {
  settle();
  is_concluded_ = true;
  for (const ContextState& context : contexts_) {
    if (context.rank >= 0 && !context.finished && !context.excused)
      report_.unfinished_ranks.insert(context.rank);
  }
  for (auto& [key, remarks] : std::exchange(checks_->overflows, {})) {
    for (auto& [context, remark] : remarks)
      checks_->findings.classify(std::move(remark), Severity::warning);
  }
  weigh_groups(checks_->groups.close());
  if (auto unused = checks_->faults.unused()) checks_->findings.add_error(*unused);
  decide();
}

Report Engine::full_report() const {
  Report report = report_;
  checks_->findings.add_warnings_to(report);
  if (!checks_->timeline) return report;
  report.trace = to_trace_events(*this, *checks_->timeline);
  if (checks_->timeline->is_cut_short()) {
    report.notices.insert(fmt::format("the timeline ends after {} spans", Timeline::kMostSpans));
  }
  return report;
}

bool Engine::wants_timeline() const { return checks_->timeline.has_value(); }

void Engine::matched(Match match) {
  const auto shared = std::make_shared<const Match>(std::move(match));
  checks_->history.add(*this, shared);
  checks_->order.match(shared);
  if (checks_->timeline) checks_->timeline->add(shared);
}

void Engine::report_hazards() {
  for (const auto& hazard : checks_->order.take_hazards())
    weigh(hazard_remark(*this, hazard), Severity::warning);
}

void Engine::claim_device(ContextId id, int rank, int node, int device) {
  weigh_all(checks_->devices.claim(id, rank, {node, device}), Severity::warning);
}

void Engine::note_overflow(ContextId id, const Remark& remark) {
  auto& remarks = checks_->overflows[PendingFindings::key_of(remark)];
  remarks.try_emplace(id, remark);
}

void Engine::apply(ContextId id, CheckFinite /*request*/) {
  for (auto& [key, remarks] : checks_->overflows) remarks.erase(id);
}

void Engine::apply(ContextId id, Flag request) {
  Remark remark{request.kind, std::move(request.headline), {}, std::move(request.advice)};
  for (Flag::Row& row : request.rows) {
    const int rank = row.rank >= 0 ? row.rank : std::max(state(id).rank, 0);
    remark.rows.push_back({rank, site(id, row.site), std::move(row.what)});
  }
  state(id).halted |=
      weigh(std::move(remark), request.is_warning ? Severity::warning : Severity::error);
}

void Engine::apply(ContextId id, const DeclareGroup& request) {
  if (state(id).excused) return;
  weigh_groups(checks_->groups.declare(id, request, site(id, request.site)));
}

void Engine::weigh_groups(const std::vector<Remark>& remarks) {
  for (const Remark& remark : remarks) {
    if (aborted() || !checks_->findings.classify(remark, Severity::error)) continue;
    if (!group_mismatch_) group_mismatch_ = PendingFindings::finding_of(remark);
  }
}

void Engine::apply(ContextId id, UseDevice request) {
  weigh_all(checks_->devices.use(id, {request.node, request.device}, site(id, request.site)),
            Severity::warning);
}

void Engine::apply(ContextId id, AddSpans request) {
  if (checks_->timeline) checks_->timeline->add(id, std::move(request));
}

void Engine::apply(ContextId id, ExpectFault request) {
  request.fault.rank = state(id).rank;
  checks_->faults.expect(request.fault);
}

void Engine::apply(ContextId id, ReachFaultPoint request) {
  ContextState& context = state(id);
  if (request.fault.rank >= 0 && request.fault.rank != context.rank) return;
  request.fault.rank = context.rank;
  if (!checks_->faults.strike(request.fault, site(id, request.site))) return;
  context.struck = true;
  context.excused |= request.fault.kind == Fault::Kind::kill;
  if (request.fault.kind == Fault::Kind::kill) report_.killed_ranks.insert(context.rank);
  if (request.fault.kind != Fault::Kind::oom) checks_->groups.note_fault(id);
  report_.notices.insert(request.fault.describe());
}

// After a fault, it is for their launcher to say whether ranks that fail end the job.
bool Engine::is_excused(ContextId id) const {
  return context(id).excused || (!context(id).seated && checks_->faults.cause());
}

void Engine::apply(ContextId id, Restartable request) {
  state(id).excused |= checks_->failed_attempts.contains(request.attempt);
  state(id).attempt = std::move(request.attempt);
}

// True if the launcher will try again. The last attempt is judged as usual.
bool Engine::leave_to_launcher(ContextId id, const Remark& failure) {
  const std::string attempt = state(id).attempt;
  if (attempt.empty() || failure.kind == FindingKind::invalid_buffer) return false;
  checks_->failed_attempts.insert(attempt);
  for (ContextState& context : contexts_) context.excused |= context.attempt == attempt;
  const Remark::Row& row = failure.rows.front();
  report_.notices.insert(fmt::format("rank {}{} ({}{}{}), and its launcher started the ranks again",
                                     row.rank, failure.headline, name_site(row.site),
                                     row.site.known() ? ": " : "", row.what));
  return true;
}

void Engine::apply(ContextId id, Fail request) {
  if (aborted()) return;
  if (request.kind == FindingKind::internal_error) {
    Finding finding = internal_error(request.error);
    finding.traceback = std::move(request.traceback);
    return end_with({std::move(finding)});
  }
  const int rank = request.rank >= 0 ? request.rank : state(id).rank;
  if (rank < 0 || is_excused(id)) return;
  Remark remark = exception_remark(rank, std::move(request));
  if (leave_to_launcher(id, remark)) return;
  state(id).halted = true;
  ended_by_exception_ = !has_suspects() || ended_by_exception_;
  report(std::move(remark));
}

void Engine::apply(ContextId id, Exit request) {
  ContextState& context = state(id);
  context.finished = true;
  context.waits.clear();
  if (!context.seated) checks_->devices.forget(id);
  if (context.rank < 0) return;
  if (request.cause == Exit::Cause::status && request.number == 0) {
    if (!context.halted && !context.excused) weigh_groups(checks_->groups.leave(id));
    return;
  }
  context.excused = is_excused(id);
  if (context.excused || context.halted) return;
  if (!aborted() && leave_to_launcher(id, exit_remark(context, request))) return;
  const bool by_signal = request.cause == Exit::Cause::signal;
  if (!aborted()) {
    checks_->findings.add_error(exit_remark(context, request), by_signal);
  } else if (by_signal && std::exchange(ended_by_exception_, false)) {
    report_.findings.insert(report_.findings.begin(),
                            PendingFindings::finding_of(exit_remark(context, request)));
  }
}

}  // namespace manyrank::sim
