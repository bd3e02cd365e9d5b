#include "manyrank/sim/context.h"

#include <unistd.h>

#include <algorithm>

#include "manyrank/sim/access_search.h"
#include "rank/access_log.h"
#include "rank/span_log.h"
#include "rank/stream_check.h"

namespace manyrank::sim {
namespace {

// A rank that never waits asks what has finished after this many transfers or bytes, so that it can
// forget finished transfers and reuse their memory.
constexpr std::size_t kTransfersPerPoll = 64;
constexpr std::size_t kBytesPerPoll = std::size_t{32} << 20U;

}  // namespace

Context::Context(Membership membership, std::shared_ptr<Embedding> embedding)
    : link_(std::move(membership.link)),
      embedding_(std::move(embedding)),
      topology_(membership.topology),
      node_(membership.node),
      is_serial_(membership.controls.serial),
      stack_file_(std::move(membership.stack_file)),
      memory_(std::move(membership.memory)),
      access_log_(std::make_unique<AccessLog>()),
      spans_(membership.controls.wants_timeline() ? std::make_unique<SpanLog>() : nullptr),
      faults_(membership.controls.fault_list()) {}

Context::~Context() = default;

void Context::show_only(std::vector<int> devices) {
  const Lock lock(mutex_);
  topology_.devices_per_node = static_cast<int>(devices.size());
  memory_.show_only(std::move(devices));
}

std::byte* Context::allocate(int device, std::size_t size) { return allocate(device, size, {}); }

std::byte* Context::allocate(Stream stream, std::size_t size) {
  return allocate(stream.device, size, stream);
}

std::byte* Context::allocate(int device, std::size_t size, std::optional<Stream> home) {
  if (size == 0) return nullptr;
  Lock lock(mutex_);
  count_allocation(lock, device, size);
  std::byte* const block = memory_.reserve(device, size);
  try {
    memory_.charge(block, device);
    check_new_block(lock, block, size, device, home);
  } catch (...) {
    if (!lock) lock.lock();
    memory_.release(memory_.retire(block));
    throw;
  }
  lock.unlock();
  if (topology_.poison && card() != nullptr) {
    card()->card.fill(card()->queue, block, 0xFF, size);
    await_engine_queue();
  } else if (topology_.poison) {
    poison({block, size});
  }
  return block;
}

bool Context::adopt(Stream stream, std::byte* block, std::size_t size) {
  Lock lock(mutex_);
  if (!memory_.is_uncharged(block)) return false;
  count_allocation(lock, stream.device, size);
  memory_.charge(block, stream.device);
  check_new_block(lock, block, size, stream.device, stream);
  return true;
}

void Context::free(std::byte* block) {
  if (block == nullptr) return;
  Lock lock(mutex_);
  const std::span<std::byte> bytes = memory_.retire(block);
  const std::optional<Stream> home_in_use = access_log_->remove_block(
      address_of(block), host_,
      [&](Stream stream) -> const Event& { return streams_[stream].tail; });
  const Access whole{address_of(block), bytes.size(), true};
  Orphan orphan;
  for (auto& [ticket, transfer] : pending_) {
    if (!conflict({&whole, 1}, transfer.accesses)) continue;
    if (!orphan) orphan = std::make_shared<std::span<std::byte>>(bytes);
    transfer.orphans.push_back(orphan);
  }
  if (!orphan) memory_.release(bytes);
  if (!home_in_use) return;
  lock.unlock();
  const SiteId site = intern(embedding_->site(/*while_freeing=*/true));
  lock.lock();
  access_log_->set_free_site(*home_in_use, site);
}

Event Context::record(Stream stream) {
  const Lock lock(mutex_);
  close_span();
  return streams_[stream].tail;
}

void Context::wait(Stream stream, const Event& event) {
  const Lock lock(mutex_);
  close_span();
  streams_[stream].tail.include(event);
  asked_about_.include(event);
}

void Context::synchronize(const Event& event) {
  Lock lock(mutex_);
  asked_about_.include(event);
  if (auto tickets = unfinished(event); !tickets.empty()) {
    hold(lock, std::move(tickets), Hold::host_sync);
  }
  await_engine_queue();
  close_span();
  host_.include(event);
}

void Context::synchronize_device(int device) {
  Event all;
  {
    const Lock lock(mutex_);
    for (const auto& [stream, state] : streams_) {
      if (stream.device == device) all.include(state.tail);
    }
  }
  synchronize(all);
}

void Context::catch_up(Stream stream) {
  catch_up(record(stream));
  const Lock lock(mutex_);
  queue_after_engine(stream);
}

void Context::catch_up(const Event& event) {
  Lock lock(mutex_);
  if (auto tickets = unfinished(event); !tickets.empty()) {
    hold(lock, std::move(tickets), Hold::tensor_op);
  }
  host_.include(event);  // what runs now may tell the host so
}

bool Context::query(const Event& event) {
  Lock lock(mutex_);
  if (!asked_about_.covers(event)) {
    asked_about_.include(event);
    return false;
  }
  if (!unfinished(event).empty()) hold(lock, {}, Hold::host_sync);
  if (!unfinished(event).empty()) return false;
  await_engine_queue();
  close_span();
  host_.include(event);
  return true;
}

void Context::access(Stream stream, std::string_view what, std::span<const Access> accesses) {
  const SiteId site = intern(embedding_->site(/*while_freeing=*/false));
  Lock lock(mutex_);
  if (observer_) observer_(stream, what, accesses);
  const Step step{++last_step_};
  Event& tail = streams_[stream].tail;

  std::vector<Flag> races = note_uses(stream, step, what, site, accesses, tail);
  tail.include(stream, {}, step);
  raise(lock, std::move(races));

  std::vector<Ticket> tickets;
  for (const auto& [ticket, transfer] : pending_) {
    if (conflict(accesses, transfer.accesses)) tickets.push_back(ticket);
  }
  if (!tickets.empty()) hold(lock, std::move(tickets), Hold::tensor_op);
  await_engine_queue();
  if (spans_) add_span(stream, what, site);
}

void Context::observe(AccessObserver observer) {
  const Lock lock(mutex_);
  observer_ = std::move(observer);
}

Event Context::submit(Transfer transfer) {
  Lock lock(mutex_);
  count_call(lock, transfer.lanes);
  if (transfer.parts.size() > 1) raise(lock, races_within(transfer));
  for (const Stream stream : transfer.streams) {
    const std::set<Ticket>& queue = streams_[stream].pending;
    if (queue.size() >= kQueueDepth) hold(lock, {*queue.begin()}, Hold::queue_full);
  }
  if (last_ticket_ % kTransfersPerPoll == 0 || bytes_since_poll_ >= kBytesPerPoll) {
    hold(lock, {}, Hold::host_sync);
  }
  if (observer_) observer_(transfer.streams.front(), "transfer", transfer.accesses);
  for (const Access& access : transfer.accesses) bytes_since_poll_ += access.size;

  Event point = streams_[transfer.streams.front()].tail;
  for (const Stream stream : std::span(transfer.streams).subspan(1))
    point.include(streams_[stream].tail);
  for (const LaneId lane : transfer.lanes) point.include(lane_tails_[lane]);
  const Ticket ticket{++last_ticket_};
  const Step step{++last_step_};
  const Stream first = transfer.streams.front();
  if (transfer.parts.empty())
    transfer.parts = {{transfer.accesses.size(), "transfer", transfer.site}};
  std::vector<Flag> races;
  std::size_t begin = 0;
  for (const Transfer::Part& part : transfer.parts) {
    const auto own = std::span(transfer.accesses).subspan(begin, part.accesses_end - begin);
    std::ranges::move(note_uses(first, step, part.what, part.site, own, point, true),
                      std::back_inserter(races));
    begin = part.accesses_end;
  }
  if (spans_) {
    spans_->add({first, step, ticket, transfer.site, std::string(transfer.parts.front().what),
                 false, memory_.stats(first.device).bytes.current},
                {point, host_});
    flush_spans();
  }
  for (const Stream stream : transfer.streams) queue_before_engine(stream);
  link_->post(Submit{ticket, unfinished(point), transfer.lanes, transfer.site,
                     std::move(transfer.payload), first.device});
  if (spans_) spans_->skip();
  for (const Stream stream : transfer.streams) point.include(stream, ticket, step);
  for (const LaneId lane : transfer.lanes) lane_tails_[lane] = point;
  for (const Stream stream : transfer.streams) {
    streams_[stream].tail = point;
    streams_[stream].pending.insert(ticket);
  }
  pending_[ticket] = {std::move(transfer.streams),
                      sorted_for_search(std::move(transfer.accesses)),
                      {},
                      std::move(transfer.lanes)};
  raise(lock, std::move(races));
  if (is_serial_) hold(lock, {}, Hold::host_sync);
  return point;
}

Bytes Context::exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload) {
  const std::vector<LaneId> drained = lanes;
  Bytes result = end_exchange(begin_exchange(std::move(lanes), site, std::move(payload)), site);
  const Lock lock(mutex_);
  for (const LaneId lane : drained) {
    if (const auto tail = lane_tails_.extract(lane)) host_.include(tail.mapped());
  }
  return result;
}

Ticket Context::begin_exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload) {
  const Lock lock(mutex_);
  return queue_exchange({{}, {}, std::move(lanes), site, std::move(payload)});
}

Ticket Context::queue_exchange(Submit request) {
  const Ticket ticket = request.ticket = Ticket{++last_ticket_};
  link_->post(std::move(request));
  pending_[ticket] = {};
  return ticket;
}

bool Context::is_finished(Ticket ticket) {
  Lock lock(mutex_);
  if (pending_.contains(ticket)) hold(lock, {}, Hold::host_sync);
  return !pending_.contains(ticket);
}

Bytes Context::end_exchange(Ticket ticket, SiteId site) {
  Lock lock(mutex_);
  // Another thread's reply may carry the result, and that thread may not have absorbed it yet.
  while (pending_.contains(ticket)) hold(lock, {ticket}, Hold::host_sync, site);
  auto result = results_.extract(ticket);
  return result.empty() ? Bytes() : std::move(result.mapped());
}

LaneId Context::new_lane() {
  const Lock lock(mutex_);
  return LaneId{++last_lane_};
}

void Context::take_turn() {
  Lock lock(mutex_);
  if (is_serial_) hold(lock, {}, Hold::host_sync);
}

int Context::offer_stack(int thread) {
  post(OfferStack{getpid(), thread});
  return stack_file_.get();
}

SiteId Context::intern(const Site& site) {
  if (!site.known()) return {};
  const Lock lock(mutex_);
  const auto [entry, is_new] = sites_.try_emplace(site, static_cast<SiteId>(sites_.size() + 1));
  if (is_new) link_->post(DefineSite{site});
  return entry->second;
}

std::vector<Ticket> Context::unfinished(const Event& event) const {
  std::vector<Ticket> tickets;
  for (const Event::Entry& entry : event.entries()) {
    if (pending_.contains(entry.ticket)) tickets.push_back(entry.ticket);
  }
  return tickets;
}

void Context::hold(Lock& lock, std::vector<Ticket> tickets, Hold reason, SiteId site) {
  if (is_dead_) throw JobAborted("this rank has been killed on demand");
  const WaitId id{++last_wait_};
  flush_spans();
  lock.unlock();
  const Embedding::Caller caller = tickets.empty() ? Embedding::Caller() : embedding_->caller();
  if (site == SiteId{}) site = caller.id != SiteId{} ? caller.id : intern(caller.site);
  link_->post(Await{id, std::move(tickets), reason, site, caller.bystanders});

  std::optional<Reply> reply;
  try {
    embedding_->block([&] { return (reply = link_->collect(id)).has_value(); });
  } catch (const JobAborted&) {
    throw;
  } catch (...) {
    // Even a withdrawn wait is answered, and the completions in that reply must not be lost.
    link_->post(Withdraw{id});
    while (!reply) reply = link_->collect(id);
    lock.lock();
    absorb(*reply);
    throw;
  }
  lock.lock();
  if (spans_) spans_->skip();
  if (!reply) return;
  absorb(*reply);
  if (!reply->abort_reason.empty()) throw JobAborted(reply->abort_reason);
}

void Context::absorb(Reply& reply) {
  bytes_since_poll_ = 0;
  broken_ = std::move(reply.broken);
  fault_fired_ |= reply.struck;
  for (Completion& completion : reply.finished) {
    auto transfer = pending_.extract(completion.ticket);
    for (const Stream stream : transfer.mapped().streams) {
      streams_[stream].pending.erase(completion.ticket);
    }
    for (const Orphan& orphan : transfer.mapped().orphans) {
      if (orphan.use_count() == 1) memory_.release(*orphan);
    }
    if (!completion.result.empty()) results_[completion.ticket] = std::move(completion.result);
  }
}

}  // namespace manyrank::sim
