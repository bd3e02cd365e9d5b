#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "common/recycling.h"
#include "manyrank/sim/context.h"
#include "rank/engine_client.h"
#include "rank/span_log.h"

namespace manyrank::sim {

// The transfers that a context has sent to the engine, and does not yet know to have finished.
// Functions that return tickets share one list, which lasts until the lock is released or the next
// of them is called.
class PendingTransfers {
 public:
  PendingTransfers(EngineClient& client, StreamTable& streams, SpanLog& spans, DeviceMemory& memory)
      : client_(client), streams_(streams), spans_(spans), memory_(memory) {}

  Ticket next_ticket() { return Ticket{++last_ticket_}; }
  LaneId new_lane() { return LaneId{++last_lane_}; }
  [[nodiscard]] std::uint32_t lane_count() const { return last_lane_; }

  // Holds the thread while one of the streams is full, and now and then asks what has finished.
  void make_room(Lock& lock, std::span<const Stream> streams);
  // Sends a transfer that starts after the event. Takes its payload, object and accesses, and
  // leaves in their place those of an earlier transfer, for reuse.
  void submit(Ticket ticket, Transfer& transfer, const Event& after);
  // Sends one that is on no stream.
  Ticket submit_exchange(Submit request);
  Bytes take_result(Ticket ticket);

  // Waits for the transfers, or until `gives_up` returns true.
  void hold(Lock& lock, std::span<const Ticket> tickets, Hold reason, SiteId site = {},
            const std::function<bool()>& gives_up = {});
  // A watchful wait. False if the limit has passed.
  bool hold_within(Lock& lock, std::span<const Ticket> tickets, WaitLimit limit);
  // Only learns what has finished. In a serial job, other ranks run meanwhile.
  void poll(Lock& lock) { hold(lock, {}, Hold::host_sync); }
  // Whether a reply since the last call has said that a fault fires.
  bool take_fault_fired() { return std::exchange(fault_fired_, false); }

  [[nodiscard]] bool empty() const { return pending_.empty(); }
  [[nodiscard]] bool contains(Ticket ticket) const { return pending_.contains(ticket); }
  std::span<const Ticket> before(const Event& event);
  std::span<const Ticket> in_conflict_with(std::span<const Access> accesses);
  // Whether a fault keeps a transfer from finishing: before that event, or on that lane.
  [[nodiscard]] bool is_broken(const Event& event) const;
  [[nodiscard]] bool is_broken(LaneId lane) const;

  // Gives freed bytes back to the memory, as soon as no transfer uses them.
  void release_when_unused(std::span<std::byte> bytes);

 private:
  using FreedBytes = std::shared_ptr<std::span<std::byte>>;
  struct Pending {
    std::vector<Stream> streams;
    std::vector<LaneId> lanes;
    std::vector<Access> accesses;  // from sorted_for_search()
    std::vector<FreedBytes> freed;
  };

  void absorb(Reply& reply);

  EngineClient& client_;
  StreamTable& streams_;
  SpanLog& spans_;
  DeviceMemory& memory_;

  RecyclingMap<Ticket, Pending> pending_;
  std::map<Stream, std::size_t> depths_;
  std::map<Ticket, Bytes> results_;
  std::vector<Ticket> broken_;
  std::vector<Ticket> listed_;
  Request request_ = Submit();  // kept for its buffers
  std::uint64_t last_ticket_ = 0;
  std::uint32_t last_lane_ = 0;
  std::size_t bytes_since_poll_ = 0;
  bool fault_fired_ = false;
};

}  // namespace manyrank::sim
