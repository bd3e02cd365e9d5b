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

  // One of its calls, which has the accesses from the last part's end on.
  struct Part {
    std::size_t accesses_end = 0;
    std::string_view what;  // must stay valid
    SiteId site{};
    bool to_self = false;
  };
  std::vector<Part> parts;
  // Benchmarks send and receive in one buffer on purpose, so that is only a warning.
  bool may_be_timing_only = false;
};

// Hears of every access to device memory, by op or transfer, in program order.
using AccessObserver = std::function<void(Stream, std::string_view what, std::span<const Access>)>;

class AccessLog;
class SpanLog;

// One rank's view of its node: memory, streams and events, like a CUDA context. It keeps the
// order of streams itself, finds the races that this order allows, and talks to the engine only to
// start a transfer or to wait for one.
// Thread-safe. Whatever can hold the thread can throw JobAborted.
class Context {
 public:
  // Unfinished transfers that a stream takes before it holds the host.
  static constexpr std::size_t kQueueDepth = 1024;

  Context(Membership membership, std::shared_ptr<Embedding> embedding);
  ~Context();

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] int node() const { return node_; }
  // Renumbers the devices as CUDA_VISIBLE_DEVICES does, in topology() too. Call before using one.
  void show_only(std::vector<int> devices);
  [[nodiscard]] int physical(int device) const { return memory_.physical(device); }

  // Poisoned memory on the device. Throws OutOfMemory.
  std::byte* allocate(int device, std::size_t size);
  // The same from a stream's pool: once freed, the block is that stream's to give out again.
  std::byte* allocate(Stream stream, std::size_t size);
  // Likewise takes over a block that DeviceMemory::reserve has made. False if it is none.
  bool adopt(Stream stream, std::byte* block, std::size_t size);
  // Never holds the thread. The bytes outlive the transfers that use them.
  void free(std::byte* block);
  // Frees into that stream's pool, as cudaFreeAsync does.
  void free(Stream stream, std::byte* block);
  // Once freed, the block is not given out again before that stream's work is done.
  void record_stream(const void* block, Stream stream);
  // Calls `use` with the DeviceMemory, under the context's lock.
  template <typename Use>
  auto with_memory(Use&& use) {
    const std::lock_guard lock(mutex_);
    return std::forward<Use>(use)(memory_);
  }

  Event record(Stream stream);
  void wait(Stream stream, const Event& event);
  void synchronize(const Event& event);
  void synchronize(Stream stream);
  void synchronize_device(int device);
  // The same, but throws CommunicatorError if one that comes before the event has failed.
  void synchronize_or_fail(const Event& event);
  // Whether a fault keeps a transfer from finishing: on that lane, or before that event.
  bool has_failed(LaneId lane);
  bool has_failed(const Event& event);
  // Holds the thread for the stream's work where a real GPU would queue an op behind it.
  void catch_up(Stream stream);
  // Likewise for the transfers before an event.
  void catch_up(const Event& event);
  // Whether the event has happened. The first question about a transfer that nothing has waited
  // for is answered "no", so that a program cannot depend on luck.
  bool query(const Event& event);

  // On the GPU, each stream has a queue there. A transfer waits for what its queues hold when it is
  // submitted, and a queue takes no more work before catch_up() or synchronize().
  [[nodiscard]] CardShare* card() const { return memory_.card(); }
  // The stream of a queue that the program has made.
  Stream stream_of(Card::Queue queue, int device);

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

  // Makes a fault strike this rank at its `at`-th call or allocation from now.
  void inject(Fault::Kind kind, std::uint64_t at);
  // In a serial job, holds the thread until it is this rank's turn. A rank begins with this.
  void take_turn();
  // Lets the host signal a thread for the rank's stack. Returns the file that a process writes to.
  int offer_stack(int thread = os::thread_id());
  // Sends what the timeline lacks. A rank ends with this.
  void flush();

  // Reports a mistake of this rank, and holds the thread for good if the rules make it an error.
  void flag(Flag flag);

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
    std::vector<LaneId> lanes;
  };
  struct StreamState {
    Event tail;
    std::set<Ticket> pending;
    std::optional<Card::Queue> queue;
  };

  [[nodiscard]] std::vector<Ticket> unfinished(const Event& event) const;
  // Unlocks while it waits. With no tickets it only learns what has finished.
  void hold(Lock& lock, std::vector<Ticket> tickets, Hold reason, SiteId site = {});
  void absorb(Reply& reply);
  Ticket queue_exchange(Submit request);

  // In context_checks.cpp. Those that take the lock may unlock for a while.
  void check_new_block(Lock& lock, std::byte* block, std::size_t size, int device,
                       std::optional<Stream> home);
  std::vector<Flag> note_uses(Stream stream, Step step, std::string_view what, SiteId site,
                              std::span<const Access> accesses, const Event& tail,
                              bool is_transfer = false);
  void raise(Lock& lock, std::vector<Flag> flags);
  void add_span(Stream stream, std::string_view what, SiteId site);
  void close_span();
  void flush_spans();

  // In context_card.cpp. Without a card they do nothing.
  void queue_before_engine(Stream stream);
  void queue_after_engine(Stream stream);
  void await_engine_queue() const;
  Card::Queue queue_of(Stream stream);

  // In context_faults.cpp.
  bool strikes(Lock& lock, Fault::Kind kind, std::uint64_t count);
  void count_allocation(Lock& lock, int device, std::size_t size);
  void count_call(Lock& lock, const std::vector<LaneId>& lanes);
  [[nodiscard]] bool is_broken(const Event& event) const;
  std::byte* allocate(int device, std::size_t size, std::optional<Stream> home);

  std::unique_ptr<Link> link_;
  std::shared_ptr<Embedding> embedding_;
  Topology topology_;
  int node_;
  bool is_serial_;
  os::Fd stack_file_;

  std::mutex mutex_;
  DeviceMemory memory_;
  std::map<Stream, StreamState> streams_;
  std::map<std::pair<Card::Queue, int>, Stream> adopted_;
  std::map<Ticket, Pending> pending_;  // not yet known to have finished
  std::map<Ticket, Bytes> results_;
  Event asked_about_;  // what has been waited for or queried
  std::size_t bytes_since_poll_ = 0;
  std::map<Site, SiteId> sites_;
  AccessObserver observer_;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t last_wait_ = 0;
  std::uint32_t last_lane_ = 0;

  std::uint64_t last_step_ = 0;
  Event host_;  // what the host knows to have happened
  std::map<LaneId, Event> lane_tails_;
  std::unique_ptr<AccessLog> access_log_;
  std::set<std::pair<FindingKind, std::vector<SiteId>>> raised_;
  std::set<int> devices_used_;
  std::unique_ptr<SpanLog> spans_;  // null unless there is a timeline

  std::vector<Fault> faults_;
  std::uint64_t calls_ = 0;
  std::uint64_t allocations_ = 0;
  std::vector<Ticket> broken_;
  bool fault_fired_ = false;
  bool is_dead_ = false;
};

}  // namespace manyrank::sim
