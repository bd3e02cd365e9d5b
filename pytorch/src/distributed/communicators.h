#pragma once

#include <c10/core/Device.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "manyrank/fakecomm/communicator.h"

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
  struct Channel {
    fakecomm::Communicator communicator;
    sim::Stream stream;  // for asynchronous calls
  };

  explicit Communicators(GroupIdentity identity) : identity_(std::move(identity)) {}

  [[nodiscard]] const GroupIdentity& identity() const { return identity_; }

  // The first call holds the thread until the other members make theirs.
  Channel for_group(c10::DeviceIndex device, std::string_view purpose, sim::SiteId site);
  Channel for_pair(int peer, c10::DeviceIndex device, std::string_view purpose, sim::SiteId site);
  void adopt(const fakecomm::Communicator& communicator);
  // A call is about to be made on this stream. If a graph captures it, NCCL cannot end the
  // communicator while that graph lives, and close() warns of that.
  void note_call(const Channel& channel, sim::Stream stream);

  [[nodiscard]] std::optional<c10::DeviceIndex> first_device();
  [[nodiscard]] bool has_failed();
  void wait_for_all();
  void close(bool abort);

 private:
  using Key = std::pair<int, int>;  // the device, or -1 and the peer

  Channel find_or_open(Key key, fakecomm::Invitation invitation, sim::SiteId site);
  Channel remember(Key key, const fakecomm::Communicator& communicator);

  GroupIdentity identity_;
  std::mutex mutex_;  // never held while the thread is
  std::map<Key, Channel> channels_;
  std::set<std::weak_ptr<CudaGraph>, std::owner_less<>> graphs_;
  bool closed_ = false;
};

}  // namespace manyrank::pytorch
