#include "manyrank/sim/engine.h"

#include <fmt/format.h>

#include <algorithm>

#include "deadlock.h"
#include "manyrank/sim/explanation.h"
#include "manyrank/sim/os.h"

namespace manyrank::sim {
namespace {

Finding exception_finding(int rank, Fail failure) {
  Explanation explanation;
  explanation.add(rank, failure.site, std::move(failure.error));
  if (failure.kind == FindingKind::invalid_buffer) {
    return explanation.finish(
        failure.kind, fmt::format("rank {} passes a bad buffer", rank),
        "Pass memory of the communicator's device, large enough for the count.");
  }
  Finding finding =
      failure.kind == FindingKind::out_of_memory
          ? explanation.finish(failure.kind, fmt::format("rank {} ran out of memory", rank),
                               "Use less device memory, or raise the cap with --memory.")
          : explanation.finish(failure.kind, fmt::format("rank {} failed", rank),
                               "Fix this error first; what other ranks did next follows from it.");
  finding.traceback = std::move(failure.traceback);
  return finding;
}

Finding exit_finding(const ContextState& context, Exit exit) {
  std::string how = "died without exiting: it crashed or was killed";
  if (exit.cause == Exit::Cause::status) how = fmt::format("exited with status {}", exit.number);
  if (exit.cause == Exit::Cause::signal) how = "was killed by " + os::signal_name(exit.number);
  const Site& last = context.sites.at(static_cast<std::size_t>(context.last_site));
  Explanation explanation;
  explanation.add(context.rank, last, last.known() ? "its last NCCL call" : "made no NCCL call");
  return explanation.finish(FindingKind::rank_failed, fmt::format("rank {} {}", context.rank, how),
                            "Find out why this rank ended; what other ranks did follows from it.");
}

}  // namespace

Engine::Engine(std::unique_ptr<Fabric> fabric, int seats)
    : fabric_(std::move(fabric)), seats_(seats) {
  report_.ranks = seats;
  for (int rank = 0; rank < seats; ++rank) {
    const ContextId id = add_context();
    state(id).rank = rank;
    state(id).seated = true;
    refresh(id);
  }
}

ContextId Engine::add_context() {
  contexts_.emplace_back();
  return static_cast<ContextId>(contexts_.size() - 1);
}

void Engine::attach(ContextId id, std::shared_ptr<AddressSpace> memory) {
  state(id).memory = std::move(memory);
}

void Engine::handle(ContextId id, Request request) {
  if (state(id).finished) return;
  std::visit([&](auto& alternative) { apply(id, std::move(alternative)); }, request);
  start_ready_transfers();
  refresh(id);
  if (running_ranks_ == 0 && !aborted()) {
    if (auto finding = find_deadlock(*this, /*trust_bystanders=*/true)) report(*finding);
  }
}

std::vector<std::pair<ContextId, Reply>> Engine::take_replies() {
  return std::exchange(replies_, {});
}

void Engine::settle() {
  if (aborted()) return;
  if (auto finding = find_deadlock(*this, /*trust_bystanders=*/false)) report(*finding);
}

void Engine::declare_stall(double seconds) {
  if (aborted()) return;
  if (auto finding = describe_stall(*this, seconds)) report(*finding);
}

void Engine::apply(ContextId id, DefineSite request) {
  state(id).sites.push_back(std::move(request.site));
}

void Engine::apply(ContextId id, Identify request) {
  if (!state(id).seated) state(id).rank = request.rank;
  report_.ranks = std::max(report_.ranks, request.size);
  ranks_[{std::move(request.world), request.rank}] = id;
}

void Engine::apply(ContextId id, Submit request) {
  ContextState& context = state(id);
  const Ticket ticket = request.ticket;
  for (const LaneId lane : request.lanes) {
    const auto [tail, is_first] = context.lane_tails.try_emplace(lane, ticket);
    if (!is_first) request.after.push_back(std::exchange(tail->second, ticket));
  }
  std::erase_if(request.after, [&](Ticket other) { return !context.transfers.contains(other); });
  for (const Ticket other : request.after) context.transfers.at(other).dependents.push_back(ticket);
  if (request.after.empty()) ready_.push_back({id, ticket});
  if (request.site != SiteId{}) context.last_site = request.site;
  context.transfers[ticket].request = std::move(request);
}

void Engine::apply(ContextId id, Await request) { state(id).waits.push_back(std::move(request)); }

void Engine::apply(ContextId id, Withdraw request) {
  for (Await& wait : state(id).waits) {
    if (wait.id == request.id) wait.tickets.clear();
  }
}

void Engine::apply(ContextId id, Cancel request) {
  std::vector<Ticket> doomed;
  for (const auto& [ticket, transfer] : state(id).transfers) {
    if (std::ranges::count(transfer.request.lanes, request.lane) == 0) continue;
    if (transfer.started) fabric_->cancel({id, ticket});
    doomed.push_back(ticket);
  }
  for (const Ticket ticket : doomed) finish({id, ticket});
}

void Engine::apply(ContextId id, CountThread request) { state(id).threads += request.change; }

void Engine::apply(ContextId /*id*/, NoteUnchecked request) {
  report_.unchecked_groups.insert(std::move(request.group));
}

void Engine::apply(ContextId /*id*/, Notice request) {
  report_.notices.insert(std::move(request.text));
}

void Engine::apply(ContextId id, Fail request) {
  const int rank = request.rank >= 0 ? request.rank : state(id).rank;
  if (aborted() || rank < 0) return;
  ended_by_exception_ = true;
  report(exception_finding(rank, std::move(request)));
}

void Engine::apply(ContextId id, Exit request) {
  ContextState& context = state(id);
  context.finished = true;
  context.waits.clear();
  if (context.rank < 0 || (request.cause == Exit::Cause::status && request.number == 0)) return;
  // The peers of a killed rank can raise (through Gloo, say) before its death is known.
  if (request.cause == Exit::Cause::signal && std::exchange(ended_by_exception_, false)) {
    report_.findings.insert(report_.findings.begin(), exit_finding(context, request));
  }
  report(exit_finding(context, request));
}

void Engine::start_ready_transfers() {
  while (!ready_.empty() && !aborted()) {
    const TransferId id = ready_.front();
    ready_.pop_front();
    const auto found = state(id.context).transfers.find(id.ticket);
    if (found == state(id.context).transfers.end()) continue;  // cancelled
    found->second.started = true;
    // The fabric may finish the transfer, and so destroy it, while it still reads the request.
    const Submit& queued = found->second.request;
    const Submit request{
        queued.ticket, {}, queued.lanes, queued.site, std::move(found->second.request.payload)};
    fabric_->start(*this, id, request);
  }
}

void Engine::finish(TransferId transfer, Bytes result) {
  ContextState& context = state(transfer.context);
  const auto done = context.transfers.extract(transfer.ticket);
  for (const Ticket ticket : done.mapped().dependents) {
    const auto dependent = context.transfers.find(ticket);
    if (dependent == context.transfers.end()) continue;  // cancelled
    std::vector<Ticket>& after = dependent->second.request.after;
    if (std::erase(after, transfer.ticket) != 0 && after.empty()) {
      ready_.push_back({transfer.context, ticket});
    }
  }
  for (const LaneId lane : done.mapped().request.lanes) {
    const auto tail = context.lane_tails.find(lane);
    if (tail != context.lane_tails.end() && tail->second == transfer.ticket) {
      context.lane_tails.erase(tail);
    }
  }
  context.news.push_back({transfer.ticket, std::move(result)});
  refresh(transfer.context);
}

void Engine::report(Finding finding) {
  if (aborted()) return;
  report_.findings.push_back(std::move(finding));
  for (std::size_t id = 0; id < contexts_.size(); ++id) refresh(static_cast<ContextId>(id));
}

void Engine::refresh(ContextId id) {
  ContextState& context = state(id);
  std::erase_if(context.waits, [&](const Await& wait) {
    const auto unfinished = [&](Ticket ticket) { return context.transfers.contains(ticket); };
    const bool holds = std::ranges::any_of(wait.tickets, unfinished);
    if (holds && !aborted()) return false;
    // After a finding a rank still gets what was done before it, however late it asks.
    const bool refused = aborted() && (holds || wait.tickets.empty());
    replies_.emplace_back(id, Reply{wait.id, std::exchange(context.news, {}),
                                    refused ? to_text(report_.findings.front()) : ""});
    return true;
  });
  const bool running = context.rank >= 0 && context.has_free_thread();
  running_ranks_ += static_cast<int>(running) - static_cast<int>(context.running);
  context.running = running;
  if (context.finished && context.transfers.empty()) context.memory.reset();
}

void Engine::count_checked_call(ContextId id) {
  ++state(id).checked_calls;
  ++report_.checked_calls;
}

std::byte* Engine::resolve(ContextId id, Address address, std::size_t size) const {
  const auto& memory = context(id).memory;
  return memory ? memory->resolve(address, size) : nullptr;
}

const Site& Engine::site(ContextId id, SiteId site) const {
  return context(id).sites.at(static_cast<std::size_t>(site));
}

std::optional<ContextId> Engine::find_rank(const std::string& world, int rank) const {
  const auto found = ranks_.find({world, rank});
  if (found == ranks_.end()) return std::nullopt;
  return found->second;
}

const ContextState& Engine::context(ContextId id) const {
  return contexts_.at(static_cast<std::size_t>(id));
}

ContextState& Engine::state(ContextId id) { return contexts_.at(static_cast<std::size_t>(id)); }

}  // namespace manyrank::sim
