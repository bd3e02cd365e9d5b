// A context's public face. It has the lock, and hands all work to the parts in this folder.

#include "manyrank/sim/context.h"

#include <unistd.h>

#include "rank/block_allocator.h"
#include "rank/host_syncs.h"
#include "rank/op_queue.h"
#include "rank/stream_captures.h"

namespace manyrank::sim {

struct Context::Parts : RankServices {
  Parts(Membership membership, std::shared_ptr<LanguageRuntime> runtime)
      : RankServices(membership, std::move(runtime)),
        topology(membership.topology),
        node(membership.node),
        controls(membership.controls),
        stack_file(std::move(membership.stack_file)),
        blocks(*this, node, topology.poison),
        ops(*this, membership.controls.serial),
        syncs(*this),
        captures(memory) {}

  Topology topology;
  int node;
  Controls controls;
  std::atomic<bool> has_exited = false;  // so the engine answers no more
  os::Fd stack_file;
  std::mutex mutex;
  BlockAllocator blocks;
  OpQueue ops;
  HostSyncs syncs;
  StreamCaptures captures;
};

Context::Context(Membership membership, std::shared_ptr<LanguageRuntime> runtime)
    : parts_(std::make_unique<Parts>(std::move(membership), std::move(runtime))) {}

Context::~Context() = default;

std::mutex& Context::mutex() { return parts_->mutex; }

// Devices and their memory.

DeviceMemory& Context::memory() { return parts_->memory; }
const Topology& Context::topology() const { return parts_->topology; }
const Controls& Context::controls() const { return parts_->controls; }
int Context::node() const { return parts_->node; }
int Context::physical(int device) const { return parts_->memory.physical(device); }
CardShare* Context::card() const { return parts_->memory.card(); }

void Context::show_only(std::vector<int> devices) {
  const Lock lock(mutex());
  parts_->topology.devices_per_node = static_cast<int>(devices.size());
  parts_->memory.show_only(std::move(devices));
}

std::byte* Context::allocate(int device, std::size_t size) {
  Lock lock(mutex());
  return parts_->blocks.allocate(lock, {{device}, size}, BlockAllocator::Source::device);
}

std::byte* Context::allocate(Stream stream, std::size_t size) {
  Lock lock(mutex());
  return parts_->blocks.allocate(lock, {stream, size}, BlockAllocator::Source::stream);
}

bool Context::adopt(Stream stream, std::byte* block, std::size_t size) {
  Lock lock(mutex());
  return parts_->blocks.adopt(lock, {stream, size}, BlockAllocator::Source::stream, block);
}

std::byte* Context::allocate(const Allocation& allocation) {
  Lock lock(mutex());
  return parts_->blocks.allocate(lock, allocation, BlockAllocator::Source::cache);
}

bool Context::adopt(const Allocation& allocation, std::byte* block) {
  Lock lock(mutex());
  return parts_->blocks.adopt(lock, allocation, BlockAllocator::Source::cache, block);
}

void Context::set_aside(std::byte* block) {
  const Lock lock(mutex());
  parts_->blocks.discharge(block);
}

void Context::reuse(const Allocation& allocation, std::byte* block) {
  const Lock lock(mutex());
  parts_->memory.charge(block, allocation, parts_->streams.host());
}

void Context::free(std::byte* block) {
  Lock lock(mutex());
  parts_->blocks.free(lock, block);
}

void Context::free(Stream stream, std::byte* block) {
  Lock lock(mutex());
  parts_->races.set_home(address_of(block), stream);
  parts_->blocks.free(lock, block);
}

void Context::record_stream(const void* block, Stream stream) {
  const Lock lock(mutex());
  parts_->blocks.record_stream(block, stream);
}

// Streams and events.

Stream Context::stream_of(Card::Queue queue, int device) {
  const Lock lock(mutex());
  const Stream stream = parts_->streams.stream_for(queue, device);
  parts_->backend->set_queue(stream, queue);
  return stream;
}

Stream Context::new_stream(int device) {
  const Lock lock(mutex());
  return parts_->streams.new_stream(device);
}

Event Context::record(Stream stream) {
  const Lock lock(mutex());
  if (parts_->captures.takes(stream)) return parts_->captures.record(stream);
  parts_->spans.close();
  Event event = parts_->streams.tail(stream);
  event.mark_recorded();
  return event;
}

Event Context::record_device(int device) {
  const Lock lock(mutex());
  parts_->spans.close();
  return parts_->streams.device_tail(device);
}

void Context::wait(Stream stream, const Event& event) {
  const Lock lock(mutex());
  if (parts_->captures.takes(stream) || StreamCaptures::takes(event)) {
    return parts_->captures.wait(stream, event);
  }
  parts_->spans.close();
  parts_->streams.tail(stream).include(event);
  parts_->streams.note_asked_about(event);
}

void Context::synchronize(const Event& event) {
  Lock lock(mutex());
  parts_->captures.refuse_host_wait(event);
  parts_->syncs.synchronize(lock, event);
}

void Context::synchronize(Stream stream) {
  Lock lock(mutex());
  parts_->captures.refuse(stream, "the CPU waits for a stream that captures a graph");
  parts_->syncs.synchronize(lock, stream);
}

void Context::synchronize_device(int device) {
  Lock lock(mutex());
  parts_->captures.refuse_device_sync(device);
  parts_->syncs.synchronize(lock, parts_->streams.device_tail(device));
}

void Context::synchronize_or_fail(const Event& event) { (void)synchronize_within(event, {}); }

bool Context::synchronize_within(const Event& event, WaitLimit limit) {
  Lock lock(mutex());
  parts_->captures.refuse_host_wait(event);
  return parts_->syncs.synchronize_within(lock, event, limit);
}

void Context::catch_up(Stream stream) {
  Lock lock(mutex());
  parts_->captures.refuse(stream, "the CPU waits for a stream that captures a graph");
  parts_->spans.close();
  const Event end = parts_->streams.tail(stream);  // a copy, since the wait gives up the lock
  parts_->syncs.catch_up(lock, end);
  parts_->backend->order_after_engine(stream);
}

void Context::catch_up(const Event& event) {
  Lock lock(mutex());
  parts_->captures.refuse_host_wait(event);
  parts_->syncs.catch_up(lock, event);
}

bool Context::query(const Event& event) {
  Lock lock(mutex());
  parts_->captures.refuse_host_wait(event);
  return parts_->syncs.query(lock, event);
}

// Graphs.

void Context::begin_capture(Stream stream) {
  const Lock lock(mutex());
  parts_->captures.begin(stream);
}

std::shared_ptr<Graph> Context::end_capture(Stream stream) {
  Lock lock(mutex());
  const StreamCaptures::Ended ended = parts_->captures.end(stream);
  lock.unlock();
  if (ended.error) throw CaptureError(*ended.error);
  return ended.graph;
}

CaptureInfo Context::capture_info(Stream stream) {
  const Lock lock(mutex());
  return parts_->captures.info(stream);
}

void Context::capture(Stream stream, GraphOp op) {
  const Lock lock(mutex());
  parts_->captures.add(stream, op);
}

void Context::refuse_if_capturing(Stream stream, std::string_view why) {
  const Lock lock(mutex());
  parts_->captures.refuse(stream, why);
}

// Ops.

void Context::access(Stream stream, std::string_view what, std::span<const Access> accesses) {
  access(stream, what, op_site(), accesses);
}

void Context::access(Stream stream, std::string_view what, SiteId site,
                     std::span<const Access> accesses) {
  Lock lock(mutex());
  parts_->captures.refuse(stream, "manyrank cannot record this operation in a graph");
  parts_->ops.add_op(lock, stream, what, site, accesses);
}

TensorWork Context::begin_work() { return TensorWork(parts_->counters.work); }

void Context::observe(AccessObserver observer) {
  const Lock lock(mutex());
  parts_->ops.observe(std::move(observer));
}

LastUse Context::last_use(Address begin, std::uint64_t size) {
  const Lock lock(mutex());
  const Access read{begin, size, /*writes=*/false};
  LastUse use = parts_->races.last_use(begin);
  use.now = parts_->streams.last_step();
  use.is_being_written = size != 0 && !parts_->pending.in_conflict_with({&read, 1}).empty();
  return use;
}

// Host memory and files.

void Context::access_pinned(Stream stream, SiteId site, const Access& access,
                            std::weak_ptr<const void> block) {
  Lock lock(mutex());
  parts_->races.note_pinned_use(lock, stream, site, access, std::move(block));
}

void Context::access_on_cpu(std::string_view what, const Access& access, bool is_partial) {
  Lock lock(mutex());
  parts_->races.note_cpu_use(lock, what, access, is_partial);
}

bool Context::has_pinned_in_use() {
  const Lock lock(mutex());
  return parts_->races.has_pinned_in_use();
}

void Context::use_file(UseFile use, bool must_arrive) {
  using Kind = UseFile::Kind;
  must_arrive |= use.kind != Kind::read && use.kind != Kind::observe && use.kind != Kind::search;
  use.node = parts_->node;
  Lock lock(mutex());
  parts_->streams.take_waited(use.waited);
  parts_->client.post(std::move(use));
  // In a serial job no other rank runs meanwhile, and a wait would end this rank's turn.
  if (must_arrive && !parts_->controls.serial && !parts_->has_exited) {
    parts_->pending.hold(lock, {}, Hold::withdrawn);
  }
}

// Transfers.

Event Context::submit(Transfer transfer) {
  Event end;
  Lock lock(mutex());
  if (parts_->captures.takes(transfer)) return parts_->captures.add(transfer);
  parts_->ops.add_transfer(lock, transfer, &end);
  return end;
}

void Context::submit_swapping(Transfer& transfer) {
  Lock lock(mutex());
  if (parts_->captures.takes(transfer)) return void(parts_->captures.add(transfer));
  parts_->ops.add_transfer(lock, transfer, nullptr);
}

bool Context::passes_objects() const { return parts_->client.link().passes_objects(); }

Bytes Context::exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload) {
  const std::vector<LaneId> drained = lanes;
  Bytes result = end_exchange(begin_exchange(std::move(lanes), site, std::move(payload)), site);
  const Lock lock(mutex());
  for (const LaneId lane : drained) parts_->streams.note_drained(lane);
  return result;
}

Ticket Context::begin_exchange(std::vector<LaneId> lanes, SiteId site, Bytes payload) {
  const Lock lock(mutex());
  return parts_->pending.submit_exchange({{}, {}, std::move(lanes), site, std::move(payload)});
}

bool Context::is_finished(Ticket ticket) {
  Lock lock(mutex());
  if (parts_->pending.contains(ticket)) parts_->pending.poll(lock);
  if (parts_->pending.contains(ticket)) return false;
  parts_->streams.note_waited(ticket);
  return true;
}

Bytes Context::end_exchange(Ticket ticket, SiteId site) {
  Lock lock(mutex());
  PendingTransfers& pending = parts_->pending;
  // Another thread's reply may carry the result, and that thread may not have absorbed it yet.
  while (pending.contains(ticket)) pending.hold(lock, {&ticket, 1}, Hold::host_sync, site);
  parts_->streams.note_waited(ticket);
  return pending.take_result(ticket);
}

bool Context::await_exchange(Ticket ticket, SiteId site, Hold reason,
                             const std::function<bool()>& gives_up) {
  Lock lock(mutex());
  PendingTransfers& pending = parts_->pending;
  bool has_given_up = false;
  const auto ask = [&] { return has_given_up = gives_up && gives_up(); };
  while (pending.contains(ticket) && !has_given_up) {
    pending.hold(lock, {&ticket, 1}, reason, site, ask);
  }
  return !pending.contains(ticket);
}

LaneId Context::new_lane() {
  const Lock lock(mutex());
  return parts_->pending.new_lane();
}

void Context::use_store(std::string_view key, bool writes) {
  // Keys share channels, which have numbers below those of Gloo's groups.
  constexpr std::uint64_t kChannels = 1024;
  Lock lock(mutex());
  UseStore use{std::hash<std::string_view>()(key) % kChannels, writes};
  parts_->streams.take_waited(use.waited);
  post(std::move(use));
  // The engine must hear of the write before it hears of a read that has seen it.
  if (writes) parts_->pending.poll(lock);
}

// Faults and findings.

void Context::inject(Fault::Kind kind, std::uint64_t at) {
  const Lock lock(mutex());
  parts_->faults.inject(kind, at);
}

bool Context::has_failed(const Event& event) {
  const Lock lock(mutex());
  return parts_->pending.is_broken(event);
}

bool Context::has_failed(LaneId lane) {
  Lock lock(mutex());
  if (!parts_->pending.empty()) parts_->pending.poll(lock);
  return parts_->pending.is_broken(lane);
}

void Context::flag(Flag flag) {
  Lock lock(mutex());
  parts_->flags.send(lock, {std::move(flag)});
}

// The rank's life, and its sites.

void Context::take_turn() {
  Lock lock(mutex());
  parts_->ops.take_turn(lock);
}

int Context::offer_stack(int thread) {
  post(OfferStack{getpid(), thread});
  return parts_->stack_file.get();
}

void Context::flush() {
  // At exit, another thread may have been stopped with the lock.
  const Lock lock(mutex(), std::try_to_lock);
  if (!lock) return;
  parts_->spans.flush();
  parts_->blocks.send_peaks();
}

void Context::send_memory() {
  const Lock lock(mutex());
  parts_->blocks.send_peaks();
}

SiteId Context::intern(const Site& site) { return parts_->client.intern(site); }
SiteId Context::caller_site() { return intern(parts_->client.runtime().caller().site); }
SiteId Context::op_site() { return intern(parts_->client.runtime().site(/*while_freeing=*/false)); }
bool Context::is_in_backward() { return parts_->client.runtime().is_in_backward(); }

void Context::post(Request request) {
  if (std::holds_alternative<Exit>(request)) parts_->has_exited = true;
  parts_->client.post(std::move(request));
}

}  // namespace manyrank::sim
