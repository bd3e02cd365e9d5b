#include "rank/pending_transfers.h"

#include <algorithm>

#include "manyrank/sim/access_search.h"

namespace manyrank::sim {
namespace {

// A rank that never waits asks what has finished after this many transfers or bytes, so that it can
// forget finished transfers and reuse their memory.
constexpr std::size_t kTransfersPerPoll = 64;
constexpr std::size_t kBytesPerPoll = std::size_t{32} << 20U;

}  // namespace

void PendingTransfers::make_room(Lock& lock, std::span<const Stream> streams) {
  for (const Stream stream : streams) {
    if (depths_[stream] < Context::kQueueDepth) continue;
    const auto oldest = std::ranges::find_if(pending_, [&](const auto& entry) {
      return std::ranges::count(entry.second.streams, stream) != 0;
    });
    hold(lock, std::array{oldest->first}, Hold::queue_full);
  }
  if (last_ticket_ % kTransfersPerPoll == 0 || bytes_since_poll_ >= kBytesPerPoll) poll(lock);
}

void PendingTransfers::submit(Ticket ticket, Transfer& transfer, const Event& after) {
  auto& request = std::get<Submit>(request_);
  const std::span<const Ticket> earlier = before(after);
  request.ticket = ticket;
  request.after.assign(earlier.begin(), earlier.end());
  request.past.clear();
  for (const Event::Entry& entry : after.entries()) {
    if (entry.ticket != Ticket{}) request.past.push_back(entry.ticket);
  }
  streams_.take_waited(request.waited);
  request.lanes = transfer.lanes;
  request.site = transfer.site;
  request.payload = std::move(transfer.payload);
  request.device = transfer.streams.front().device;
  request.severs = false;
  request.object = std::move(transfer.object);
  client_.link().post_swapping(request_);
  transfer.object = std::move(request.object);

  for (const Stream stream : transfer.streams) ++depths_[stream];
  for (const Access& access : transfer.accesses) bytes_since_poll_ += access.size;
  Pending& pending = pending_.add(ticket);
  pending.streams = transfer.streams;
  pending.lanes = transfer.lanes;
  pending.accesses.swap(transfer.accesses);
  pending.accesses = sorted_for_search(std::move(pending.accesses));
}

Ticket PendingTransfers::submit_exchange(Submit request) {
  const Ticket ticket = request.ticket = next_ticket();
  streams_.take_waited(request.waited);
  client_.post(std::move(request));
  pending_.add(ticket) = {};
  return ticket;
}

Bytes PendingTransfers::take_result(Ticket ticket) {
  auto result = results_.extract(ticket);
  return result.empty() ? Bytes() : std::move(result.mapped());
}

void PendingTransfers::hold(Lock& lock, std::span<const Ticket> tickets, Hold reason, SiteId site,
                            const std::function<bool()>& gives_up) {
  client_.require_alive();
  spans_.flush();
  client_.await(lock, tickets, reason, site, [this](Reply& reply) { absorb(reply); }, gives_up);
}

bool PendingTransfers::hold_within(Lock& lock, std::span<const Ticket> tickets, WaitLimit limit) {
  client_.require_alive();
  spans_.flush();
  bool timed_out = false;
  const auto take = [&](Reply& reply) {
    timed_out = reply.timed_out;
    absorb(reply);
  };
  client_.await(lock, tickets, Hold::watchful, {}, take, {}, limit);
  return !timed_out;
}

void PendingTransfers::absorb(Reply& reply) {
  spans_.skip();
  bytes_since_poll_ = 0;
  broken_.swap(reply.broken);
  fault_fired_ |= reply.struck;
  for (Completion& completion : reply.finished) {
    Pending& done = pending_.remove(completion.ticket);
    for (const Stream stream : done.streams) --depths_[stream];
    for (const FreedBytes& bytes : done.freed) {
      if (bytes.use_count() == 1) memory_.release(*bytes);
    }
    done.freed.clear();
    if (!completion.result.empty()) results_[completion.ticket] = std::move(completion.result);
  }
}

std::span<const Ticket> PendingTransfers::before(const Event& event) {
  listed_.clear();
  for (const Event::Entry& entry : event.entries()) {
    if (pending_.contains(entry.ticket)) listed_.push_back(entry.ticket);
  }
  return listed_;
}

std::span<const Ticket> PendingTransfers::in_conflict_with(std::span<const Access> accesses) {
  listed_.clear();
  for (const auto& [ticket, transfer] : pending_) {
    if (conflict(accesses, transfer.accesses)) listed_.push_back(ticket);
  }
  return listed_;
}

bool PendingTransfers::is_broken(const Event& event) const {
  return std::ranges::any_of(broken_, [&](Ticket ticket) {
    const Pending* const transfer = pending_.find(ticket);
    return transfer != nullptr && !transfer->streams.empty() &&
           event.last_of(transfer->streams.front()).ticket >= ticket;
  });
}

bool PendingTransfers::is_broken(LaneId lane) const {
  return std::ranges::any_of(broken_, [&](Ticket ticket) {
    const Pending* const transfer = pending_.find(ticket);
    return transfer != nullptr && std::ranges::count(transfer->lanes, lane) != 0;
  });
}

void PendingTransfers::release_when_unused(std::span<std::byte> bytes) {
  const Access whole{address_of(bytes.data()), bytes.size(), true};
  const std::span<const Ticket> users = in_conflict_with({&whole, 1});
  if (users.empty()) return memory_.release(bytes);
  const auto shared = std::make_shared<std::span<std::byte>>(bytes);
  for (const Ticket ticket : users) pending_.find(ticket)->freed.push_back(shared);
}

}  // namespace manyrank::sim
