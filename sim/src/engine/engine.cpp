#include "manyrank/sim/engine.h"

#include <algorithm>

#include "engine/checks.h"
#include "manyrank/sim/card.h"

namespace manyrank::sim {

Engine::Engine(std::unique_ptr<Fabric> fabric, int seats, const std::optional<Controls>& controls)
    : fabric_(std::move(fabric)),
      seats_(seats),
      on_gpu_(controls && controls->on_gpu),
      checks_(std::make_unique<Checks>(controls.value_or(Controls()), controls.has_value())) {
  report_.ranks = seats;
  if (on_gpu_) {
    report_.notices.insert(Card::is_played() ? "a virtual device played the GPU"
                                             : "on the GPU, races and overflow are not checked");
  }
  for (int rank = 0; rank < seats; ++rank) {
    const ContextId id = add_context();
    state(id).rank = rank;
    state(id).seated = true;
    refresh(id);
  }
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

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
  report_hazards();
  if (!checks_->gathers) decide();
  if (turn_ == id && (state(id).finished || !state(id).waits.empty())) turn_.reset();
  refresh(id);
  if (checks_->serial && !turn_ && !aborted()) pass_turn();
  if (running_ranks_ == 0) look_for_deadlock(/*trust_bystanders=*/true);
}

std::vector<std::pair<ContextId, Reply>> Engine::take_replies() {
  return std::exchange(replies_, {});
}

void Engine::apply(ContextId id, DefineSite request) {
  state(id).sites.push_back(std::move(request.site));
}

void Engine::apply(ContextId id, Identify request) {
  if (!state(id).seated) state(id).rank = request.rank;
  report_.ranks = std::max(report_.ranks, request.size);
  checks_->groups.enrol(id, request);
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
  if (request.device >= 0) checks_->order.queue({id, ticket}, request.device);
  context.transfers[ticket].request = std::move(request);
}

void Engine::apply(ContextId id, Await request) { state(id).waits.push_back(std::move(request)); }

void Engine::apply(ContextId id, Withdraw request) {
  for (Await& wait : state(id).waits) {
    if (wait.id == request.id) wait = {wait.id, {}, Hold::withdrawn};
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

void Engine::apply(ContextId /*id*/, Pause request) { pauses_ += request.change; }

void Engine::start_ready_transfers() {
  while (!ready_.empty() && !aborted()) {
    const TransferId id = ready_.front();
    ready_.pop_front();
    const auto found = state(id.context).transfers.find(id.ticket);
    if (found == state(id.context).transfers.end()) continue;  // cancelled
    found->second.started = true;
    // The fabric may finish the transfer, and so destroy it, while it still reads the request.
    Submit& queued = found->second.request;
    if (queued.severs) {
      fabric_->sever(*this, id.context, queued.lanes.at(0));
      finish(id);
      continue;
    }
    const Submit request{queued.ticket, {}, queued.lanes, queued.site, std::move(queued.payload)};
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
  context.broken.erase(transfer.ticket);
  checks_->order.finish(transfer);
  context.news.push_back({transfer.ticket, std::move(result)});
  refresh(transfer.context);
}

void Engine::mark_broken(TransferId transfer) {
  state(transfer.context).broken.insert(transfer.ticket);
  refresh(transfer.context);
}

bool Engine::waits_for_broken(const ContextState& context, std::vector<Ticket> tickets) {
  for (std::set<Ticket> seen; !context.broken.empty() && !tickets.empty();) {
    const auto transfer = context.transfers.find(tickets.back());
    tickets.pop_back();
    if (transfer == context.transfers.end() || !seen.insert(transfer->first).second) continue;
    if (context.broken.contains(transfer->first)) return true;
    std::ranges::copy(transfer->second.request.after, std::back_inserter(tickets));
  }
  return false;
}

bool Engine::still_holds(const ContextState& context, const Await& wait) {
  if (wait.hold == Hold::verdict) return context.halted;
  if (wait.hold == Hold::watchful && waits_for_broken(context, wait.tickets)) return false;
  return std::ranges::any_of(wait.tickets,
                             [&](Ticket ticket) { return context.transfers.contains(ticket); });
}

void Engine::refresh(ContextId id) {
  ContextState& context = state(id);
  const bool lacks_turn = checks_->serial && context.seated && turn_ != id;
  std::erase_if(context.waits, [&](const Await& wait) {
    const bool holds = still_holds(context, wait);
    if ((holds || (lacks_turn && wait.hold != Hold::withdrawn)) && !aborted()) return false;
    // After a finding a rank still gets what was done before it, however late it asks.
    const bool refused = aborted() && (holds || wait.tickets.empty());
    replies_.emplace_back(id, Reply{wait.id,
                                    std::exchange(context.news, {}),
                                    refused ? to_text(report_.findings.front()) : "",
                                    {context.broken.begin(), context.broken.end()},
                                    std::exchange(context.struck, false)});
    return true;
  });
  const bool running = context.rank >= 0 && context.has_free_thread() && !context.halted;
  running_ranks_ += static_cast<int>(running) - static_cast<int>(context.running);
  context.running = running;
  if (context.finished && context.transfers.empty()) context.memory.reset();
}

// The first turn comes once all ranks wait for one, so that the seed alone decides.
bool Engine::pass_turn() {
  std::vector<ContextId> ready;
  for (int seat = 0; seat < seats_; ++seat) {
    const ContextState& rank = contexts_[seat];
    if (!has_had_turn_ && rank.running) return false;
    if (std::ranges::any_of(rank.waits,
                            [&](const Await& wait) { return !still_holds(rank, wait); })) {
      ready.push_back(static_cast<ContextId>(seat));
    }
  }
  if (ready.empty()) return false;
  const ContextId next = ready[checks_->draws() % ready.size()];
  turn_ = next;
  has_had_turn_ = true;
  refresh(next);
  return true;
}

void Engine::lend_turn() {
  if (!turn_ || !pass_turn()) return;
  report_.notices.insert(
      "a rank slept or waited outside NCCL, so the next one ran beside it: this order may not "
      "repeat");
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
