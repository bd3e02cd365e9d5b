#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "manyrank/sim/link.h"
#include "manyrank/sim/stream.h"

namespace manyrank::sim {

// A transfer as its context sees it.
struct Transfer {
  std::vector<Stream> streams;  // not empty; it waits for all of them, and they for it
  std::vector<LaneId> lanes;
  std::vector<Access> accesses;
  SiteId site{};
  Bytes payload;
};

// Hears of every access to device memory, by op or transfer, in program order.
using AccessObserver = std::function<void(Stream, std::string_view what, std::span<const Access>)>;

// One rank's view of its node: memory, streams and events, like a CUDA context. It keeps the
// order of streams itself and talks to the engine only to start a transfer or to wait for one.
// Thread-safe. Whatever can hold the thread can throw JobAborted.
class Context {
 public:
  // Unfinished transfers that a stream takes before it holds the host.
  static constexpr std::size_t kQueueDepth = 1024;

  Context(Membership membership, std::shared_ptr<Embedding> embedding);

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] int node() const { return node_; }

  // Poisoned memory on the device. Throws OutOfMemory.
  std::byte* allocate(int device, std::size_t size);
  // Never holds the thread. The bytes outlive the transfers that use them.
  void free(std::byte* block);
  // Calls `use` with the DeviceMemory, under the context's lock.
  template <typename Use>
  auto with_memory(Use&& use) {
    const std::lock_guard lock(mutex_);
    return std::forward<Use>(use)(memory_);
  }

  Event record(Stream stream);
  void wait(Stream stream, const Event& event);
  void synchronize(const Event& event);
  void synchronize(Stream stream) { synchronize(record(stream)); }
  void synchronize_device(int device);
  // Holds the thread for the stream's work where a real GPU would queue an op behind it.
  void catch_up(Stream stream);
  // Whether the event has happened. The first question about a transfer that nothing has waited
  // for is answered "no", so that a program cannot depend on luck.
  bool query(const Event& event);

  // Announces an op that is about to run. Holds the thread while a transfer uses the same bytes.
  void access(Stream stream, std::string_view what, std::span<const Access> accesses);
  void observe(AccessObserver observer);

  // Queues the transfer and returns the point just after it.
  Event submit(Transfer transfer);
  // Runs a transfer that is on no stream, holds the thread for it, and returns its result.
  Bytes exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload);
  // The same in steps, so that one thread can have several under way.
  Ticket begin_exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload);
  bool is_finished(Ticket ticket);
  Bytes end_exchange(Ticket ticket, SiteId site);
  LaneId new_lane();

  SiteId intern(const Site& site);
  SiteId caller_site() { return intern(embedding_->caller().site); }
  // For requests that need no answer.
  void post(Request request) { link_->post(std::move(request)); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // A freed block that transfers still use. It returns to the heap with the last of them.
  using Orphan = std::shared_ptr<std::span<std::byte>>;
  struct Pending {
    std::vector<Stream> streams;
    std::vector<Access> accesses;
    std::vector<Orphan> orphans;
  };
  struct StreamState {
    Event tail;
    std::set<Ticket> pending;
  };

  [[nodiscard]] std::vector<Ticket> unfinished(const Event& event) const;
  // Unlocks while it waits. With no tickets it only learns what has finished.
  void hold(Lock& lock, std::vector<Ticket> tickets, Hold reason, SiteId site = {});
  void absorb(Reply& reply);

  std::unique_ptr<Link> link_;
  std::shared_ptr<Embedding> embedding_;
  Topology topology_;
  int node_;

  std::mutex mutex_;
  DeviceMemory memory_;
  std::map<Stream, StreamState> streams_;
  std::map<Ticket, Pending> pending_;  // not yet known to have finished
  std::map<Ticket, Bytes> results_;
  Event asked_about_;  // what has been waited for or queried
  std::size_t bytes_since_news_ = 0;
  std::map<Site, SiteId> sites_;
  AccessObserver observer_;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t last_wait_ = 0;
  std::uint32_t last_lane_ = 0;
};

}  // namespace manyrank::sim
