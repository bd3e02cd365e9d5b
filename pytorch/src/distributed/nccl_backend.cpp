#include "distributed/nccl_backend.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "device/cuda_graph.h"
#include "device/dry/contents.h"
#include "device/program_view.h"
#include "device/runtime.h"
#include "device/trail.h"
#include "distributed/dry_calls.h"
#include "distributed/timeout_error.h"
#include "manyrank/sim/explanation.h"
#include "training/training_watch.h"

namespace manyrank::pytorch {
namespace {

GroupLabel label_for(const GroupIdentity& identity, NcclKind kind) {
  GroupLabel label{.kind = kind, .members = identity.members, .rank = identity.rank};
  if (label.members.empty()) {
    label.members.resize(identity.size);
    std::iota(label.members.begin(), label.members.end(), 0);
  }
  return label;
}

// On a card, a communicator's stream is none of PyTorch's, so the ops stay on the current one.
void run_on(sim::Stream stream, const std::function<void()>& ops) {
  if (is_on_card()) return ops();
  const c10::StreamGuard on_stream(to_torch(stream));
  ops();
}

// The classic backend of some releases passes the factor as a float, of which NCCL reads half.
void note_premul_sum_of_bfloat16(const fakecomm::Call& call) {
  if (call.reduce_op != fakecomm::ReduceOp::premul_sum) return;
  if (call.type != fakecomm::DataType::bfloat16) return;
  job_context().post(
      sim::Notice{"PREMUL_SUM of bfloat16 is right here, but on a GPU some releases of torch read "
                  "a wrong factor, often zero (github.com/pytorch/pytorch/issues/190745)"});
}

}  // namespace

NcclBackend::NcclBackend(GroupIdentity identity, c10::intrusive_ptr<Options> options,
                         Settings settings)
    : Backend(identity.rank, identity.size),
      options_(std::move(options)),
      settings_(settings),
      communicators_(std::move(identity)),
      log_(label_for(communicators_.identity(), settings.kind)) {
  Backend::setGroupUid(options_->group_name);
  if (settings.kind == NcclKind::bare) return;
  blocking_wait_ = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
  checks_for_nan_ = !is_nccl2(settings.kind) && c10d::getCvarBool({"TORCH_NCCL_NAN_CHECK"}, false);
}

c10d::ErrorType NcclBackend::getError() {
  if (communicators_.has_timed_out()) return c10d::ErrorType::TIMEOUT;
  return communicators_.has_failed() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

void NcclBackend::eagerConnectSingleDevice(at::Device device) {
  communicators_.for_group({resolve_device(device.index()), "creating the process group",
                            active_context().caller_site(), options_->timeout});
  eager_ = true;
}

c10::intrusive_ptr<c10d::Backend> NcclBackend::split(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  const at::Device device = guess_device();
  const sim::SiteId site = active_context().caller_site();
  const GroupIdentity& parent = communicators_.identity();
  GroupIdentity child{c10::str(parent.id, "/split/", ++splits_), "", parent.world};
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "rank ", rank, " is not in the group to split");
    child.id += c10::str("/", rank);
    if (!parent.members.empty()) child.members.push_back(parent.members[rank]);
  }
  child.name = group_title(child.members.empty() ? ranks : child.members);

  const auto position = std::ranges::find(ranks, rank_);
  const int color =
      position == ranks.end() ? fakecomm::Communicator::kNoColor : *std::ranges::min_element(ranks);
  const ChannelPtr channel =
      communicators_.for_group({device.index(), "split_group", site, options->timeout});
  if (channel->is_closed()) refuse_aborted(settings_.kind, rank_, channel->has_timed_out());
  channel->set_timeout(options->timeout);
  const auto communicator = channel->communicator().split(
      color, static_cast<int>(position - ranks.begin()), child.name, site, ranks);
  if (!communicator) return nullptr;
  child.rank = communicator->rank();
  child.size = communicator->size();
  TORCH_CHECK_VALUE(child.size == std::ssize(ranks) && child.rank == position - ranks.begin(),
                    "The ranks passed different split_ranks to split_group");

  auto own_options = c10::make_intrusive<Options>("nccl", options->timeout);
  own_options->group_name = options->group_name;
  own_options->global_ranks_in_group.assign(child.members.begin(), child.members.end());
  auto backend = c10::make_intrusive<NcclBackend>(std::move(child), std::move(own_options),
                                                  Settings{settings_.kind, false});
  backend->other_options_ = other_options_;
  backend->communicators_.adopt(*communicator);
  backend->setBoundDeviceId(device);
  backend->eager_ = true;
  return backend;
}

void NcclBackend::startCoalescing() {
  Batch::of_this_thread().begin();
  if (!coalesced_) coalesced_.emplace();
  log_.begin_coalescing();
}

WorkPtr NcclBackend::endCoalescing() {
  const auto works = std::exchange(coalesced_, std::nullopt).value_or(Works());
  if (works.empty()) {
    log_.end_coalescing();
    Batch::of_this_thread().end();
    return nullptr;
  }
  const NcclWork::Details& last = works.back()->details();
  const bool has_handle = coalesced_is_asynchronous_ || settings_.kind != NcclKind::classic;
  NcclWork::Details all{.stream = last.stream,
                        .holds_host = last.is_watchful,
                        .is_watchful = last.is_watchful,
                        .timeout = last.timeout,
                        .channel = last.channel,
                        .progress = last.channel->begin_call()};
  for (const auto& work : works) {
    const NcclWork::Details& one = work->details();
    all.results.insert(all.results.end(), one.results.begin(), one.results.end());
    all.kept.insert(all.kept.end(), one.kept.begin(), one.kept.end());
  }
  const MethodCall whole{Method::coalesced};
  all.label =
      log_.add(whole, {all.timeout, all.progress, CudaGraph::capturing(all.stream) != nullptr});
  const WorkEvent event = profile_call(whole, all.label);
  auto work = c10::make_intrusive<NcclWork>(std::move(all), event);
  Batch::of_this_thread().end(work);
  if (has_handle) return work;
  work->synchronize();
  return nullptr;
}

NcclBackend::Launch NcclBackend::prepare(MethodCall given, at::Device device,
                                         std::chrono::milliseconds timeout) const {
  if (is_nccl2(settings_.kind)) require_fit_for_nccl2(given);
  Launch launch{{}, device, timeout, {}, given.outputs, given.inputs};
  launch.given = std::move(given);
  return launch;
}

WorkPtr NcclBackend::launch(Launch launch) {
  const Method method = launch.given.method;
  const bool is_asynchronous = launch.given.asynchronous;
  const c10::intrusive_ptr<NcclWork> work = queue(std::move(launch));
  if (settings_.kind != NcclKind::classic) return work;
  if (is_asynchronous) return is_p2p(method) && coalesced_ ? nullptr : work;
  work->synchronize();
  if (work->details().holds_host) job_context().synchronize(work->details().stream);
  return nullptr;
}

c10::intrusive_ptr<NcclWork> NcclBackend::queue(Launch launch) {
  sim::Context& context = active_context();
  const sim::SiteId site = context.caller_site();
  describe(launch, site);
  const MethodCall& given = launch.given;
  const std::chrono::milliseconds timeout = timeout_for(launch);
  const ChannelPtr channel = channel_for(launch, site, timeout);
  if (channel->is_closed()) refuse_aborted(settings_.kind, rank_, channel->has_timed_out());
  // With blocking waits PyTorch starts no watchdog, so only a wait can time out.
  channel->set_timeout(blocking_wait_ ? kNoTimeout : timeout);
  has_called_ = true;

  sim::Stream stream = calling_stream(launch.device.index());
  const bool is_captured = CudaGraph::capturing(stream) != nullptr;
  communicators_.note_call(*channel, stream);
  if (given.asynchronous) {
    context.wait(channel->stream(), context.record(stream));
    stream = channel->stream();
  }
  if (checks_for_nan_) run_on(stream, [&] { assert_no_nan(given, rank_); });
  if (launch.beforehand) run_on(stream, launch.beforehand);
  if (dry::is_on())
    dry::prepare_calls(launch.calls, {launch.kept, given.inputs, given.outputs}, stream);

  // The classic backend gives no handle for a synchronous call, so nothing waits for that.
  const bool blocks =
      blocking_wait_ && (is_nccl2(settings_.kind) ? !is_captured : given.asynchronous);
  const bool holds_host = blocks || given.method == Method::barrier;
  NcclWork::Details details{.stream = stream,
                            .results = std::move(launch.results),
                            .kept = std::move(launch.kept),
                            .afterwards = std::move(launch.afterwards),
                            .holds_host = holds_host && !Batch::of_this_thread().is_open(),
                            .is_watchful = blocks,
                            .timeout = timeout,
                            .channel = channel,
                            .progress = channel->begin_call()};
  if (!is_captured) extensions_.note_call(details.progress);
  log_.name_group(getGroupUid(), getGroupDesc());
  details.label = log_.add(given, {timeout, details.progress, is_captured});
  const WorkEvent event = profile_call(given, details.label);
  auto work = c10::make_intrusive<NcclWork>(std::move(details), event);
  if (is_p2p(given.method)) work->protect_tensors();
  if (coalesced_) {
    coalesced_->push_back(work);
    coalesced_is_asynchronous_ = given.asynchronous;
  }
  Batch::of_this_thread().add(channel->communicator(), std::move(launch.calls), work);
  return work;
}

// For the findings, and for the checks of training.
void NcclBackend::describe(Launch& launch, sim::SiteId site) {
  const std::string owner = ProgramView::current()->owner_of_call();
  for (fakecomm::Call& call : launch.calls) {
    call.site = site;
    call.owner = owner;
  }
  if (settings_.kind == NcclKind::classic) note_premul_sum_of_bfloat16(launch.calls.front());
  trail::flush();
  if (TrainingWatch* const watch = TrainingWatch::of_this_thread()) {
    watch->note_calls(launch.calls, communicators_.identity().members, rank_, launch.kept,
                      launch.results);
  }
}

// The classic backend ignores the timeout in a call's options.
std::chrono::milliseconds NcclBackend::timeout_for(const Launch& launch) {
  const bool has_own = is_nccl2(settings_.kind) && launch.timeout != c10d::kUnsetTimeout;
  return (has_own ? launch.timeout : options_->timeout) + extensions_.total();
}

ChannelPtr NcclBackend::channel_for(Launch& launch, sim::SiteId site,
                                    std::chrono::milliseconds timeout) {
  require_usable(launch.device);
  fakecomm::Call& first = launch.calls.front();
  const Communicators::Need need{
      launch.device.index(), first.label.empty() ? name_of(first.op) : first.label, site, timeout};
  const bool has_pairs =
      is_nccl2(settings_.kind) ? settings_.kind == NcclKind::nccl2_lazy : !eager_;
  if (!is_p2p(first.op) || !has_pairs || Batch::of_this_thread().is_open()) {
    return communicators_.for_group(need);
  }
  return communicators_.for_pair(std::exchange(first.peer, first.peer > rank_ ? 1 : 0), need);
}

void NcclBackend::require_usable(at::Device device) {
  const std::optional<at::Device> bound = getBoundDeviceId();
  if (!is_nccl2(settings_.kind)) {
    TORCH_CHECK_WITH(DistBackendError, !bound || *bound == device, "Tensor found on device ",
                     device, " but backend constrained to ", bound.value_or(device));
  } else if (bound || is_connected()) {
    TORCH_CHECK(device == guess_device(), "Expected tensor on ", guess_device(),
                " but found tensor on ", device);
  }
}

at::Device NcclBackend::guess_device() {
  if (const std::optional<at::Device> bound = getBoundDeviceId()) return *bound;
  if (const auto used = communicators_.first_device()) return {c10::kCUDA, *used};
  const std::vector<int>& members = communicators_.identity().members;
  const int rank = members.empty() ? rank_ : members[rank_];
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(rank % device_count())};
}

std::string group_title(const std::vector<int>& members) {
  return "the group of " + sim::name_ranks(members);
}

}  // namespace manyrank::pytorch
