// The engine's public face. Each function hands its work to one of the parts in this folder.

#include "manyrank/sim/engine.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/context_copies.h"
#include "engine/request_router.h"

namespace manyrank::sim {

// Each part uses only those before it.
struct Engine::Parts {
  JobState job;
  bool gathers;
  FindingsByWorld findings{job.controls.rules(), job.worlds};
  Checks checks{{job, findings}};
  Scheduler scheduler{job, checks};
  Verdict verdict{job, findings, checks, scheduler, gathers};
  RankErrors errors{job, findings, checks, verdict};
  WorldChanges worlds{job, checks, scheduler, verdict};
  Timeouts timeouts{job, findings, scheduler};
  ContextCopies copies{job};

  void for_each_open_world(const auto& step) {
    for (const WorldId world : job.worlds.open()) {
      job.worlds.work_for(world);
      step();
    }
  }
  std::vector<Finding>& verdict_of(WorldId world) {
    return world == Worlds::kCommand ? job.report.findings : job.worlds[world].verdict;
  }
};

Engine::Engine(std::unique_ptr<Fabric> fabric, int seats, const std::optional<Controls>& controls,
               Surroundings surroundings)
    : parts_(new Parts{{*this, std::move(fabric), seats, controls.value_or(Controls()),
                        std::move(surroundings.source_line)},
                       controls && !controls->serial}) {
  if (!is_on_gpu()) return;
  parts_->job.report.notices.insert(surroundings.gpu_is_emulated
                                        ? "a virtual device played the GPU"
                                        : "on the GPU, races and overflow are not checked");
}

Engine::Engine(Engine&& other) noexcept { *this = std::move(other); }

Engine& Engine::operator=(Engine&& other) noexcept {
  parts_ = std::move(other.parts_);
  if (parts_) parts_->job.engine = this;
  return *this;
}

Engine::~Engine() = default;

Engine::Parts& Engine::change() {
  parts_->copies.note_change();
  return *parts_;
}

// For hosts.

void Engine::separate_worlds() { parts_->job.worlds.separate(); }
ContextId Engine::add_context() { return parts_->job.contexts.add(); }

void Engine::attach(ContextId id, std::shared_ptr<AddressSpace> memory) {
  change().job.contexts[id].memory = std::move(memory);
}

void Engine::handle(ContextId id, Request request) { handle_swapping(id, request); }

void Engine::handle_swapping(ContextId id, Request& request) {
  Parts& parts = change();
  if (state_of(id) == RankState::finished) return;
  parts.job.worlds.work_for(id);
  std::visit(RequestRouter{id, parts.job, parts.checks, parts.scheduler, parts.errors, parts.worlds,
                           parts.timeouts},
             request);
  parts.scheduler.start_ready_transfers();
  parts.job.worlds.work_for(id);
  parts.checks.publish(event::RequestHandled{});
  parts.verdict.decide_unless_gathering();
  parts.scheduler.release_after_request(id);
  if (!parts.job.contexts.has_running_ranks(parts.job.worlds.current())) {
    parts.verdict.look_for_deadlock(/*trust_bystanders=*/true);
  }
  change().copies.update();
}

std::vector<std::pair<ContextId, Reply>> Engine::take_replies() {
  std::vector<std::pair<ContextId, Reply>> replies;
  deliver_replies([&](ContextId id, Reply& reply) { replies.emplace_back(id, std::move(reply)); });
  return replies;
}

void Engine::deliver_replies(const std::function<void(ContextId, Reply&)>& deliver) {
  parts_->job.held.deliver_replies(deliver);
}

void Engine::settle() {
  change().for_each_open_world(
      [&] { parts_->verdict.look_for_deadlock(/*trust_bystanders=*/false); });
}

void Engine::settle(const std::set<ContextId>& active) {
  change().for_each_open_world([&] { parts_->verdict.look_for_deadlock_beside(active); });
}

void Engine::give_up(const std::exception& error) {
  change().verdict.end_job_with(
      {internal_error(fmt::format("the engine failed: {}", error.what()))});
}

bool Engine::declare_stall(double seconds, bool even_if_idle) {
  return change().verdict.declare_stall(seconds, even_if_idle);
}

std::vector<WorldId> Engine::stalled_worlds() const {
  std::vector<WorldId> worlds = parts_->job.worlds.open();
  std::erase_if(worlds, [&](WorldId world) {
    const std::vector<Finding>& verdict = parts_->verdict_of(world);
    return verdict.empty() || verdict.back().kind != FindingKind::stall ||
           !verdict.back().traceback.empty();
  });
  return worlds;
}

void Engine::add_stacks(std::string stacks, WorldId world) {
  parts_->verdict_of(world).back().traceback = std::move(stacks);
}

bool Engine::has_suspects() const {
  return std::ranges::any_of(parts_->job.worlds.ids(),
                             [&](WorldId world) { return parts_->findings[world].has_errors(); });
}

std::vector<WorldId> Engine::suspect_worlds() const {
  std::vector<WorldId> worlds;
  for (const WorldId world : parts_->job.worlds.ids()) {
    if (parts_->findings[world].has_errors()) worlds.push_back(world);
  }
  return worlds;
}

void Engine::decide() {
  for (const WorldId world : suspect_worlds()) decide(world);
}

void Engine::decide(WorldId world) {
  parts_->job.worlds.work_for(world);
  change().verdict.decide();
}

double Engine::shortest_timeout() const { return parts_->timeouts.shortest(); }

void Engine::pass_time(double seconds, const std::function<double(ContextId)>& elsewhere) {
  change().timeouts.pass(seconds, elsewhere);
}

bool Engine::lingers(ContextId id) const {
  const JobState& job = parts_->job;
  const std::optional<Test>& test = job.contexts[id].test;
  if (!job.worlds.has_failed(world_of(id)) || !job.worlds.has_name(id) || is_paused()) return false;
  return !test || (!test->runs_here && job.worlds[world_of(id)].is_overdue);
}

void Engine::note_test(ContextId id, Test test) {
  if (state_of(id) != RankState::finished) change().worlds.note_test(id, std::move(test));
}

void Engine::note_failed_test(ContextId id, Site site, std::string error) {
  parts_->job.worlds.work_for(id);
  parts_->checks.publish(event::TestFailed{id, std::move(site), std::move(error)});
}

Report Engine::report_of_test(std::uint64_t run) {
  for (const WorldId world : suspect_worlds()) {
    if (parts_->job.worlds.serves(world, run)) decide(world);
  }
  change().worlds.end_deserted_worlds(run);
  Report report;
  parts_->findings.add_to(report, run);
  return report;
}

std::optional<ContextId> Engine::turn() const { return parts_->scheduler.turn(); }
void Engine::lend_turn() { change().scheduler.lend_turn(); }
bool Engine::is_paused() const { return parts_->job.pauses > 0; }
void Engine::conclude() { change().verdict.conclude(); }
bool Engine::aborted() const { return parts_->job.is_over(); }
const Report& Engine::report() const { return parts_->job.report; }

Report Engine::full_report() const {
  Report full = report();
  parts_->findings.add_to(full);
  parts_->checks.publish_to_all(event::Reporting{full});
  fabric().add_to(full);
  return full;
}

// For the fabric, which may ask at once whether an error has ended the job.

void Engine::finish(TransferId transfer, Bytes result) {
  change().scheduler.finish(transfer, std::move(result));
}

void Engine::matched(Match match) {
  const auto shared = std::make_shared<const Match>(std::move(match));
  parts_->checks.publish(event::CallsMatched{shared});
}

void Engine::met(std::span<const TransferId> transfers) {
  parts_->checks.publish(event::TransfersMet{transfers});
}

void Engine::report(Finding finding) {
  parts_->findings.current().add_error(std::move(finding));
  change().verdict.decide_unless_gathering();
}

void Engine::report(Remark remark) {
  parts_->findings.current().add_error(std::move(remark));
  change().verdict.decide_unless_gathering();
}

bool Engine::weigh(Remark remark, Severity usual) {
  const bool is_error = parts_->findings.current().classify(std::move(remark), usual);
  change().verdict.decide_unless_gathering();
  return is_error;
}

void Engine::note_overflow(ContextId id, const Remark& remark) {
  parts_->checks.publish(event::Overflowed{id, remark});
}

void Engine::claim_device(ContextId id, int rank, int node, int device) {
  parts_->checks.publish(event::DeviceClaimed{id, rank, node, device});
  change().verdict.decide_unless_gathering();
}

void Engine::mark_broken(TransferId transfer) {
  parts_->job.transfers.mark_broken(transfer);
  change().scheduler.release(transfer.context);
}

const Controls& Engine::controls() const { return parts_->job.controls; }
bool Engine::wants_timeline() const { return parts_->job.controls.wants_timeline(); }

void Engine::count_checked_call(ContextId id) {
  ++change().job.contexts[id].checked_calls;
  ++parts_->job.report.checked_calls;
}

void Engine::count_gloo_call() { ++parts_->job.report.gloo_calls; }

void Engine::host_signalled(ContextId id, std::uint64_t channel) {
  parts_->checks.publish(event::HostSignalled{id, channel});
}

void Engine::host_awaited(ContextId id, std::uint64_t channel) {
  parts_->checks.publish(event::HostAwaited{id, channel});
}

std::byte* Engine::resolve(ContextId id, Address address, std::size_t size) const {
  AddressSpace* const memory = memory_of(id);
  return memory != nullptr ? memory->resolve(address, size) : nullptr;
}

AddressSpace* Engine::memory_of(ContextId id) const {
  return parts_->job.contexts[id].memory.get();
}

const Site& Engine::site(ContextId id, SiteId site) const {
  return parts_->job.contexts.site(id, site);
}

std::optional<ContextId> Engine::find_rank(const std::string& world, int rank) const {
  return parts_->job.contexts.find_rank(world, rank);
}

bool Engine::is_in_current_world(ContextId id) const { return parts_->job.worlds.is_current(id); }

// For analyses.

WorldId Engine::world_of(ContextId id) const { return parts_->job.contexts[id].world; }
int Engine::rank_of(ContextId id) const { return parts_->job.contexts[id].rank; }
RankState Engine::state_of(ContextId id) const { return parts_->job.contexts[id].state; }

const ContextState& Engine::context(ContextId id) const { return parts_->copies.of(id); }
std::size_t Engine::context_count() const { return parts_->job.contexts.size(); }
bool Engine::is_on_gpu() const { return parts_->job.controls.on_gpu; }
bool Engine::admits_newcomers() const { return parts_->job.contexts.admits_newcomers(); }
const Fabric& Engine::fabric() const { return *parts_->job.fabric; }

}  // namespace manyrank::sim
