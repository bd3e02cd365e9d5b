#pragma once

#include <c10/core/Device.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "distributed/channel.h"

namespace manyrank::pytorch {

class CudaGraph;

// Who a process group is.
struct GroupIdentity {
  std::string id;  // the same on all members, and unique in the job
  std::string name;
  std::string world;
  std::vector<int> members;  // ranks in that world; empty if unknown
  int rank = 0;
  int size = 0;
};

// The communicators of one process group, made when first needed, as ProcessGroupNCCL makes them:
// one for each device that the rank uses, and one for each peer of an unbatched send or receive.
class Communicators {
 public:
  // The call that needs a communicator.
  struct Need {
    c10::DeviceIndex device = 0;
    std::string_view purpose;
    sim::SiteId site{};
    std::chrono::milliseconds timeout{};  // for the others to come
  };

  explicit Communicators(GroupIdentity identity) : identity_(std::move(identity)) {}

  [[nodiscard]] const GroupIdentity& identity() const { return identity_; }

  // The first call holds the thread until the other members make theirs.
  ChannelPtr for_group(const Need& need);
  ChannelPtr for_pair(int peer, const Need& need);
  void adopt(const fakecomm::Communicator& communicator);
  // A call is about to be made on this stream. If a graph captures it, NCCL cannot end the
  // communicator while that graph lives, and close() warns of that.
  void note_call(const Channel& channel, sim::Stream stream);

  [[nodiscard]] std::optional<c10::DeviceIndex> first_device();
  [[nodiscard]] bool has_failed();
  [[nodiscard]] bool has_timed_out();
  void wait_for_all();
  void close(bool abort);

 private:
  using Key = std::pair<int, int>;  // the device, or -1 and the peer

  ChannelPtr find_or_open(Key key, fakecomm::Invitation invitation, const Need& need);
  ChannelPtr remember(Key key, ChannelPtr channel);
  std::vector<ChannelPtr> open_channels();

  GroupIdentity identity_;
  std::mutex mutex_;  // never held while the thread is
  std::map<Key, ChannelPtr> channels_;
  std::set<std::weak_ptr<CudaGraph>, std::owner_less<>> graphs_;
  bool closed_ = false;
};

}  // namespace manyrank::pytorch
