#include "distributed/communicators.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

#include "device/cuda_graph.h"
#include "device/runtime.h"
#include "distributed/copy_backs.h"

namespace manyrank::pytorch {
namespace {

constexpr int kFirstVersionToWaitForGraphs = 22600;

fakecomm::Profile profile_of_rank() {
  const auto& chosen = rank_globals().profile;
  return chosen ? *chosen : fakecomm::Profile::from_environment();
}

bool holds_calls(const std::weak_ptr<CudaGraph>& graph) {
  const std::shared_ptr<CudaGraph> live = graph.lock();
  return live && live->is_captured();
}

void warn_of_live_graph() {
  sim::Context& context = job_context();
  context.post(sim::Flag{sim::FindingKind::invalid_call,
                         "real NCCL would wait here until a CUDA graph is destroyed",
                         {{context.caller_site(), "ends a group whose calls a graph still holds"}},
                         "Delete the graph, or call its reset(), before destroy_process_group().",
                         /*is_warning=*/true});
}

}  // namespace

ChannelPtr Communicators::for_group(const Need& need) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = channels_.find({need.device, 0});
    if (found != channels_.end()) return found->second;
  }
  return find_or_open({need.device, 0},
                      {identity_.id, identity_.rank, identity_.size, need.device, identity_.name,
                       std::string(need.purpose), identity_.world, identity_.members},
                      need);
}

ChannelPtr Communicators::for_pair(int peer, const Need& need) {
  const int low = std::min(identity_.rank, peer);
  const int high = std::max(identity_.rank, peer);
  fakecomm::Invitation invitation{c10::str(identity_.id, "/pair/", low, "/", high),
                                  identity_.rank == low ? 0 : 1,
                                  low == high ? 1 : 2,
                                  need.device,
                                  identity_.name,
                                  std::string(need.purpose),
                                  identity_.world};
  if (!identity_.members.empty()) {
    invitation.members = {identity_.members[low], identity_.members[high]};
    invitation.members.resize(invitation.size);
    if (!job_context().controls().runs(identity_.members[peer]))
      invitation.group = identity_.members;
  }
  return find_or_open({-1, peer}, invitation, need);
}

void Communicators::adopt(const fakecomm::Communicator& communicator) {
  remember({communicator.device(), 0}, std::make_shared<Channel>(communicator, kNoTimeout));
}

// A single rank's calls are plain copies, which do not refer to the communicator.
void Communicators::note_call(const Channel& channel, sim::Stream stream) {
  CudaGraph* const graph = CudaGraph::capturing(stream);
  if (graph == nullptr || channel.communicator().size() == 1) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(graphs_, [](const auto& known) { return known.expired(); });
  graphs_.insert(graph->weak_from_this());
}

ChannelPtr Communicators::find_or_open(Key key, fakecomm::Invitation invitation, const Need& need) {
  {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(DistBackendError, !closed_,
                     "NCCL communicator was aborted: the process group has been destroyed");
    const auto found = channels_.find(key);
    if (found != channels_.end()) return found->second;
  }
  invitation.shares_device = is_on_card();
  invitation.profile = profile_of_rank();
  invitation.timeout = to_seconds(need.timeout);
  const fakecomm::Communicator communicator(active_context(), invitation, need.site);
  return remember(key, std::make_shared<Channel>(communicator, need.timeout));
}

ChannelPtr Communicators::remember(Key key, ChannelPtr channel) {
  const std::lock_guard lock(mutex_);
  return channels_.emplace(key, std::move(channel)).first->second;
}

std::vector<ChannelPtr> Communicators::open_channels() {
  const std::lock_guard lock(mutex_);
  std::vector<ChannelPtr> open;
  for (const auto& [key, channel] : channels_) {
    if (!channel->is_closed()) open.push_back(channel);
  }
  return open;
}

std::optional<c10::DeviceIndex> Communicators::first_device() {
  const std::lock_guard lock(mutex_);
  if (channels_.empty()) return std::nullopt;
  return static_cast<c10::DeviceIndex>(channels_.begin()->second->communicator().device());
}

bool Communicators::has_failed() {
  return std::ranges::any_of(open_channels(), [](const ChannelPtr& channel) {
    return channel->communicator().has_failed();
  });
}

bool Communicators::has_timed_out() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(channels_,
                             [](const auto& entry) { return entry.second->has_timed_out(); });
}

void Communicators::wait_for_all() {
  for (const ChannelPtr& channel : open_channels()) {
    job_context().synchronize(channel->stream());
    PendingCopyBacks::get().finish_before(job_context().record(channel->stream()));
  }
}

void Communicators::close(bool abort) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto channels = std::exchange(channels_, {});
  const auto graphs = std::exchange(graphs_, {});
  lock.unlock();
  if (is_in_bad_fork()) return;
  if (!abort && std::ranges::any_of(graphs, holds_calls) &&
      profile_of_rank().version >= kFirstVersionToWaitForGraphs) {
    warn_of_live_graph();
  }
  for (const auto& [key, channel] : channels) abort ? channel->abort() : channel->destroy();
}

}  // namespace manyrank::pytorch
