#include "manyrank/fakecomm/communicator.h"

#include <fmt/format.h>

#include <algorithm>

#include "connections.h"
#include "manyrank/sim/variables.h"
#include "manyrank/sim/wire.h"
#include "orders/algorithms.h"
#include "payload.h"
#include "ring_log.h"

namespace manyrank::fakecomm {
namespace {

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> text, Args&&... args) {
  if (!holds) throw std::invalid_argument(fmt::format(text, std::forward<Args>(args)...));
}

void check_side(const Call& call, std::vector<Buffer>& side, int blocks, std::string_view which) {
  if (blocks == 0) return side.clear();
  const std::uint64_t each = side.size() == 1 ? call.count * blocks : call.count;
  const bool uneven = call.op == Op::all_to_all && side.size() > 1;
  require(side.size() == 1 || std::ssize(side) == blocks, "{}: the {} has {} buffers, not 1 or {}",
          name_of(call.op), which, side.size(), blocks);
  for (const Buffer& buffer : side) {
    require(uneven || buffer.count == each, "{}: the {} has {} elements, not {}", name_of(call.op),
            which, buffer.count, each);
  }
}

void check_layout_count(const Call& call, const std::vector<Layout>& layouts, int blocks) {
  require(blocks == 0 || layouts.size() <= 1 || std::ssize(layouts) == blocks,
          "{}: there are {} layouts for {} blocks", name_of(call.op), layouts.size(), blocks);
}

void check(Call& call, int rank, int size) {
  require(call.op != Op::split, "use Communicator::split");
  if (has_root(call.op) || is_p2p(call.op)) {
    require(call.peer >= 0 && call.peer < size, "{}: rank {} is not in this communicator of {}",
            name_of(call.op), call.peer, size);
  }
  require(!(is_scaled(call) && size == 1 && is_float8(call.type)),
          "{}: NCCL cannot scale {} on a single rank", name_of(call.op), name_of(call.type));
  const Shape shape = shape_of(call, rank, size);
  check_side(call, call.in, shape.in, "input");
  check_side(call, call.out, shape.out, "output");
  check_layout_count(call, call.in_layouts, shape.in);
  check_layout_count(call, call.out_layouts, shape.out);
}

void check_order(const Profile& profile, const Call& call, int ranks, int nodes, bool on_card) {
  profile.check(call);
  if (call.op > Op::all_gather || profile.order != Order::nccl || !profile.like.empty()) return;
  const Algorithm algorithm = profile.algorithm_for(call, ranks, nodes);
  if (!on_card || !reduces(call.op)) return;
  const Fusion fusion = fusion_of(call.type, profile.protocol_for(call.op), profile.architecture);
  if (algorithm > Algorithm::tree || (is_scaled(call) && fusion == Fusion::part)) {
    throw UnsupportedOrder(
        "on the GPU, manyrank has only the ring and the tree, and does not scale float32 or "
        "float64 under LL128");
  }
}

std::string channel_variables() {
  const auto text = [](const char* name) { return sim::Variables().text(name).value_or(""); };
  return text("NCCL_MIN_NCHANNELS") + " " + text("NCCL_MAX_NCHANNELS");
}

// NCCL drops these before any other rank hears of them.
bool is_void(const Call& call) {
  return call.count == 0 && !is_p2p(call.op) && call.op != Op::barrier && call.op != Op::all_to_all;
}

// A call that only moves data does not write the rank's own block if that is in place already, as
// at the root of a broadcast.
bool keeps_own_block(const Call& call, int rank, int size) {
  if (reduces(call.op) || call.undefined || call.in.empty() || call.out.empty()) return false;
  const Shape shape = shape_of(call, rank, size);
  const Buffer in = call.block(call.in, shape.in > 1 ? rank : 0);
  const Buffer out = call.block(call.out, shape.out > 1 ? rank : 0);
  return in.address == out.address && in.count == out.count;
}

void add_accesses(const Call& call, int rank, int size, std::vector<sim::Access>& accesses) {
  const std::size_t width = size_of(call.type);
  const auto add = [&](sim::Address address, std::uint64_t count, bool writes) {
    if (count != 0) accesses.push_back({address, count * width, writes});
  };
  for (const Buffer& in : call.in) add(in.address, in.count, false);
  if (call.scale_at != sim::Address{}) add(call.scale_at, 1, false);
  if (!keeps_own_block(call, rank, size)) {
    for (const Buffer& out : call.out) add(out.address, out.count, true);
  } else if (call.out.size() > 1) {
    for (int from = 0; from < size; ++from) {
      if (from != rank) add(call.out[from].address, call.out[from].count, true);
    }
  } else if (shape_of(call, rank, size).out > 1) {
    add(call.out[0].address, rank * call.count, true);
    add(call.block(call.out, rank + 1).address, (size - rank - 1) * call.count, true);
  }
}

template <typename T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

CallList& calls_of(sim::Transfer& transfer) {
  auto* const calls = std::any_cast<CallList>(&transfer.object);
  return calls != nullptr ? *calls : transfer.object.emplace<CallList>();
}

// Drains the lane with a Finalize or a Close, and then waits for the members that this needs.
void end_with(const Payload& ending, sim::Context& context, sim::LaneId lane, sim::SiteId site) {
  if (context.exchange({lane}, site, sim::wire::encode(ending)).empty()) return;
  if (site == sim::SiteId{}) site = context.caller_site();
  const sim::Ticket ticket =
      context.begin_exchange({}, site, sim::wire::encode(Payload(Depart{lane})));
  context.await_exchange(ticket, site, sim::Hold::host_call, {});
}

}  // namespace

Communicator::Communicator(sim::Context& context, const Invitation& invitation, sim::SiteId site)
    : Communicator(begin_open(context, invitation, site).finish().value()) {}

std::optional<Communicator> Communicator::split(int color, int key, std::string name,
                                                sim::SiteId site, std::vector<int> members) const {
  return begin_split(color, key, std::move(name), site, std::move(members)).finish();
}

Communicator::Forming Communicator::begin_open(sim::Context& context, const Invitation& invitation,
                                               sim::SiteId site) {
  const int size = invitation.size;
  const int devices = context.topology().devices_per_node;
  require(invitation.rank >= 0 && invitation.rank < size, "rank {} is not in a communicator of {}",
          invitation.rank, size);
  require(invitation.shares_device || (invitation.device >= 0 && invitation.device < devices),
          "invalid device {}: this node has {}", invitation.device, devices);
  require(invitation.members.empty() || std::ssize(invitation.members) == size,
          "{} members are listed for a communicator of {}", invitation.members.size(), size);
  invitation.profile.check();

  Forming forming;
  Communicator& future = forming.future_;
  future.context_ = &context;
  future.lane_ = context.new_lane();
  future.device_ = invitation.device;
  future.profile_ = std::make_shared<Profile>(invitation.profile);
  forming.site_ = site;
  forming.timeout_ = invitation.timeout;
  if (invitation.timeout > 0) future.set_timeout(invitation.timeout);
  const Open open{invitation, context.node(),
                  invitation.shares_device ? -1 : context.physical(invitation.device),
                  channel_variables()};
  forming.ticket_ = context.begin_exchange({future.lane_}, site, sim::wire::encode(Payload(open)));
  return forming;
}

Communicator::Forming Communicator::begin_split(int color, int key, std::string name,
                                                sim::SiteId site, std::vector<int> members) const {
  if (context_->controls().running_ranks.empty()) members.clear();
  connections_->count_collective();
  Forming forming;
  forming.future_ = *this;
  forming.future_.connections_.reset();
  const sim::LaneId child = forming.future_.lane_ = context_->new_lane();
  forming.site_ = site;
  forming.ticket_ = context_->begin_exchange(
      {lane_}, site,
      sim::wire::encode(Payload(Split{color, key, child, std::move(name), std::move(members)})));
  return forming;
}

bool Communicator::Forming::is_ready() const { return future_.context_->is_finished(ticket_); }

std::optional<Communicator> Communicator::Forming::finish() const {
  const sim::Bytes answer = future_.context_->end_exchange(ticket_, site_);
  if (answer.empty()) return std::nullopt;
  const auto place = sim::wire::decode<Place>(answer);
  Communicator formed = future_;
  formed.rank_ = place.rank;
  formed.size_ = place.size;
  formed.nodes_ = place.nodes;
  formed.connections_ =
      std::make_shared<Connections>(*formed.context_, formed.lane_, place.rank, place.size);
  if (timeout_ > 0) formed.connections_->set_timeout(timeout_);
  if (place.rank == 0) log_rings(*formed.profile_, place.size);
  return formed;
}

sim::Event Communicator::run(sim::Stream stream, Call call) const {
  Group group;
  group.add(*this, stream, std::move(call));
  return group.launch();
}

void Communicator::drain(sim::SiteId site) const {
  context_->exchange({lane_}, site, sim::wire::encode(Payload(std::vector<Call>())));
}

void Communicator::finalize(sim::SiteId site) const {
  end_with(Finalize{.may_wait = connections_->mode() == Connecting::holds_thread}, *context_, lane_,
           site);
}

void Communicator::destroy(sim::SiteId site) const {
  end_with(Close{.may_wait = connections_->mode() != Connecting::never}, *context_, lane_, site);
}

void Communicator::abort() const {
  cancel_calls();
  context_->exchange({lane_}, {}, sim::wire::encode(Payload(Close{})));
}

void Communicator::cancel_calls() const {
  if (connections_) connections_->cancel();
  context_->post(sim::Cancel{lane_});
}

void Communicator::set_timeout(double seconds) const {
  context_->post(sim::LimitLane{lane_, seconds});
  if (connections_) connections_->set_timeout(seconds);
}

void Communicator::set_connecting(Connecting mode) const { connections_->set_mode(mode); }
bool Communicator::is_connecting() const { return connections_->is_busy_in_background(); }

void Communicator::revoke() const {
  cancel_calls();
  context_->exchange({lane_}, {}, sim::wire::encode(Payload(Revoke{})));
}

void Group::add(const Communicator& communicator, sim::Stream stream, Call call) {
  calls_of(transfer_).next() = std::move(call);
  admit(communicator, stream);
}

void Group::add_copy(const Communicator& communicator, sim::Stream stream, const Call& call) {
  calls_of(transfer_).next() = call;
  admit(communicator, stream);
}

void Group::admit(const Communicator& communicator, sim::Stream stream) {
  CallList& calls = calls_of(transfer_);
  Call& call = calls.next();
  require(context_ == nullptr || context_ == communicator.context_,
          "a group holds the calls of one rank");
  require(stream.device == communicator.device_,
          "the stream is on device {}, but the communicator on device {}", stream.device,
          communicator.device_);
  check(call, communicator.rank_, communicator.size_);
  if (communicator.size_ > 1 && !is_void(call)) {
    check_order(*communicator.profile_, call, communicator.size_, communicator.nodes_,
                communicator.context_->card() != nullptr);
  }
  context_ = communicator.context_;
  add_once(transfer_.streams, stream);
  if (is_void(call)) return;

  add_once(transfer_.lanes, communicator.lane_);
  add_accesses(call, communicator.rank_, communicator.size_, transfer_.accesses);
  transfer_.parts.push_back({transfer_.accesses.size(), name_of(call.op), call.site,
                             is_p2p(call.op) && call.peer == communicator.rank_});
  transfer_.site = call.site;
  call.communicator = communicator.lane_;
  if (!is_p2p(call.op)) communicator.connections_->count_collective();
  if (!communicator.connections_->are_enough_for(call)) {
    add_once(unconnected_, communicator.connections_);
  }
  calls.add();
}

void Group::begin_connecting() {
  for (const std::shared_ptr<Connections>& connections : unconnected_) {
    const CallList& calls = calls_of(transfer_);
    const auto ticket = connections->begin({calls.begin(), calls.end()}, transfer_.site);
    if (ticket) connecting_.push_back(*ticket);
  }
  unconnected_.clear();
}

void Group::connect() {
  begin_connecting();
  for (const sim::Ticket ticket : connecting_) {
    if (context_->end_exchange(ticket, transfer_.site).empty()) {
      throw sim::CommunicatorError("the communicator was aborted while it was connecting");
    }
  }
}

std::unique_ptr<Staging> Group::stage() {
  if (transfer_.parts.empty()) return nullptr;
  auto staging = std::make_unique<Staging>(
      *context_->with_memory([](sim::DeviceMemory& memory) { return &memory.heap(); }),
      transfer_.accesses);
  for (sim::Access& access : transfer_.accesses) access.begin = staging->staged(access.begin);
  for (Call& call : calls_of(transfer_)) {
    for (Buffer& in : call.in) in.address = staging->staged(in.address);
    for (Buffer& out : call.out) out.address = staging->staged(out.address);
    call.scale_at = staging->staged(call.scale_at);
  }
  return staging;
}

sim::Event Group::launch() {
  Group group = std::exchange(*this, {});
  if (group.transfer_.parts.empty()) {
    sim::Event point;
    for (const sim::Stream stream : group.transfer_.streams) {
      point.include(group.context_->record(stream));
    }
    return point;
  }
  group.connect();
  group.prepare_payload();
  return group.context_->submit(std::move(group.transfer_));
}

void Group::launch_and_reuse() {
  if (transfer_.parts.empty()) return void(launch());
  try {
    connect();
    prepare_payload();
    context_->submit_swapping(transfer_);
  } catch (...) {
    clear();
    throw;
  }
  clear();
}

void Group::prepare_payload() {
  if (context_->passes_objects()) return;
  CallList& calls = calls_of(transfer_);
  transfer_.payload = sim::wire::encode(Payload(
      std::vector<Call>(std::move_iterator(calls.begin()), std::move_iterator(calls.end()))));
  transfer_.object.reset();
}

void Group::clear() {
  context_ = nullptr;
  transfer_.streams.clear();
  transfer_.lanes.clear();
  transfer_.accesses.clear();
  transfer_.payload.clear();
  transfer_.parts.clear();
  transfer_.may_be_timing_only = false;
  calls_of(transfer_).clear();
  unconnected_.clear();
  connecting_.clear();
}

}  // namespace manyrank::fakecomm
