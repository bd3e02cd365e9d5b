#pragma once

#include <any>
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

// See graph.h.
class Graph;
struct GraphOp;
struct CaptureInfo;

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
  std::any object;  // in place of the payload, if the context passes objects
  // A graph's launch takes one place in a queue, so only its first transfer waits for room.
  bool continues_launch = false;
};

// What has been done to a block of device memory. A step of zero means never.
struct LastUse {
  Step written{};
  SiteId written_at{};
  Step read{};                    // the first read after that write
  Step now{};                     // of the context's latest op or transfer, whatever it has used
  bool is_being_written = false;  // by a transfer that may be unfinished
};

// While one of these lives, its rank runs a tensor op. A GPU would be faster at that, so the time
// does not count against the timeouts of the ranks that wait.
class TensorWork {
 public:
  // In the rank's counter, the ops that are running are below this, and those that have ended
  // above.
  static constexpr std::uint64_t kEnded = std::uint64_t{1} << 16U;

  explicit TensorWork(std::atomic<std::uint64_t>& counter) : counter_(counter) {
    counter_.fetch_add(1, std::memory_order_relaxed);
  }
  TensorWork(const TensorWork&) = delete;
  TensorWork& operator=(const TensorWork&) = delete;
  ~TensorWork() { counter_.fetch_add(kEnded - 1, std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t>& counter_;
};

// Hears of every access to device memory, by op or transfer, in program order.
using AccessObserver = std::function<void(Stream, std::string_view what, std::span<const Access>)>;

// One rank's view of its node: memory, streams and events, like a CUDA context. It keeps the
// order of streams itself, finds the races that this order allows, and talks to the engine only to
// start a transfer or to wait for one.
// Thread-safe. Whatever can hold the thread can throw JobAborted.
class Context {
 public:
  // Unfinished transfers that a stream takes before it holds the host.
  static constexpr std::size_t kQueueDepth = 1024;

  Context(Membership membership, std::shared_ptr<LanguageRuntime> runtime);
  ~Context();

  [[nodiscard]] const Topology& topology() const;
  [[nodiscard]] const Controls& controls() const;
  [[nodiscard]] int node() const;
  // Renumbers the devices as CUDA_VISIBLE_DEVICES does, in topology() too. Call before using one.
  void show_only(std::vector<int> devices);
  [[nodiscard]] int physical(int device) const;

  // Poisoned memory on the device. Throws OutOfMemory.
  std::byte* allocate(int device, std::size_t size);
  // The same from a stream's pool: once freed, the block is that stream's to give out again.
  std::byte* allocate(Stream stream, std::size_t size);
  // Likewise takes over a block that DeviceMemory::reserve has made. False if it is none.
  bool adopt(Stream stream, std::byte* block, std::size_t size);
  // These two do the same for a framework, whose allocator has a cache.
  std::byte* allocate(const Allocation& allocation);
  bool adopt(const Allocation& allocation, std::byte* block);
  // A graph's pool keeps the bytes of a freed block, and gives them out again. Meanwhile the block
  // does not count. The second throws OutOfMemory.
  void set_aside(std::byte* block);
  void reuse(const Allocation& allocation, std::byte* block);
  // Never holds the thread. The bytes outlive the transfers that use them.
  void free(std::byte* block);
  // Frees into that stream's pool, as cudaFreeAsync does.
  void free(Stream stream, std::byte* block);
  // Once freed, the block is not given out again before that stream's work is done.
  void record_stream(const void* block, Stream stream);
  // Calls `use` with the DeviceMemory, under the context's lock.
  template <typename Use>
  auto with_memory(Use&& use) {
    const std::lock_guard lock(mutex());
    return std::forward<Use>(use)(memory());
  }

  // A stream that nothing else uses.
  Stream new_stream(int device);
  Event record(Stream stream);
  // The point after all work that the device has queued. Captured work is not queued.
  Event record_device(int device);
  void wait(Stream stream, const Event& event);
  void synchronize(const Event& event);
  void synchronize(Stream stream);
  void synchronize_device(int device);
  // The same, but throws CommunicatorError if one that comes before the event has failed.
  void synchronize_or_fail(const Event& event);
  // Likewise, but returns false if the limit passes first.
  [[nodiscard]] bool synchronize_within(const Event& event, WaitLimit limit);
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

  // Between these two, the stream records its events, waits and transfers in a graph, and so does
  // each stream that waits for one of those events. Whatever else would use such a stream throws
  // CaptureError.
  void begin_capture(Stream stream);
  std::shared_ptr<Graph> end_capture(Stream stream);
  CaptureInfo capture_info(Stream stream);
  // Takes the place of access() and the op, on a capturing stream.
  void capture(Stream stream, GraphOp op);
  // For what cannot be captured. It invalidates the capture.
  void refuse_if_capturing(Stream stream, std::string_view why);

  // On the GPU, each stream has a queue there. A transfer waits for what its queues hold when it is
  // submitted, and a queue takes no more work before catch_up() or synchronize().
  [[nodiscard]] CardShare* card() const;
  // The stream of a queue that the program has made.
  Stream stream_of(Card::Queue queue, int device);

  // Announces an op that is about to run. Holds the thread while a transfer uses the same bytes.
  void access(Stream stream, std::string_view what, std::span<const Access> accesses);
  // The same for an op whose site is known already.
  void access(Stream stream, std::string_view what, SiteId site, std::span<const Access> accesses);
  [[nodiscard]] TensorWork begin_work();
  void observe(AccessObserver observer);
  // For the block that holds these bytes. It is no use of them, and never holds the thread.
  LastUse last_use(Address begin, std::uint64_t size);

  // The stream's last op uses these bytes of pinned host memory, and may do so until the CPU has
  // waited for it. `block` expires when they are freed.
  void access_pinned(Stream stream, SiteId site, const Access& access,
                     std::weak_ptr<const void> block);
  // The CPU itself uses these bytes of pinned memory now. With `is_partial`, it uses only some of
  // them, and which is not known.
  void access_on_cpu(std::string_view what, const Access& access, bool is_partial = false);
  // Whether such a use could race with a copy.
  bool has_pinned_in_use();
  // Fills in the request's node and tickets. If another rank may act on it, as on a `publish`, or
  // with `must_arrive`, this holds the thread until the engine has it.
  void use_file(UseFile use, bool must_arrive = false);

  // Queues the transfer and returns the point just after it.
  Event submit(Transfer transfer);
  // The same for a caller that needs no event, and reuses its buffers. The transfer is left with
  // stale values.
  void submit_swapping(Transfer& transfer);
  // Whether a transfer may have an object in place of its payload.
  [[nodiscard]] bool passes_objects() const;
  // Runs a transfer that is on no stream, holds the thread for it, and returns its result.
  Bytes exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload);
  // The same in steps, so that one thread can have several under way.
  Ticket begin_exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload);
  bool is_finished(Ticket ticket);
  Bytes end_exchange(Ticket ticket, SiteId site);
  // Waits for an exchange that has no result. False if `gives_up`, which is asked now and then with
  // no lock held, has returned true before it finished.
  bool await_exchange(Ticket ticket, SiteId site, Hold reason,
                      const std::function<bool()>& gives_up);
  LaneId new_lane();
  // Call before writing a key of a store, and after reading one.
  void use_store(std::string_view key, bool writes);

  // Makes a fault strike this rank at its `at`-th call or allocation from now.
  void inject(Fault::Kind kind, std::uint64_t at);
  // In a serial job, holds the thread until it is this rank's turn. A rank begins with this.
  void take_turn();
  // Lets the host signal a thread for the rank's stack. Returns the file that a process writes to.
  int offer_stack(int thread = os::thread_id());
  // Sends what the timeline lacks, and the peaks of memory. A rank ends with this.
  void flush();
  // Only those peaks, so far.
  void send_memory();

  // Reports a mistake of this rank, and holds the thread for good if the rules make it an error.
  void flag(Flag flag);

  SiteId intern(const Site& site);
  SiteId caller_site();
  // The same, but cheap enough for every tensor op.
  SiteId op_site();
  bool is_in_backward();
  // For requests that need no answer.
  void post(Request request);

 private:
  struct Parts;

  std::mutex& mutex();
  DeviceMemory& memory();

  std::unique_ptr<Parts> parts_;
};

}  // namespace manyrank::sim
