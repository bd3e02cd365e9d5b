#pragma once

#include <map>
#include <string>
#include <vector>

#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// Finds PyTorch groups that have one name and other members. Each gets NCCL's id from one key of
// the store when it first needs a communicator, so a member may read the other group's id. Until
// then the name does no harm.
//
// In the id of such a communicator, the members stand between two '#'. The rest is the key.
class SharedKeys {
 public:
  struct Member {
    sim::ContextId context{};
    sim::LaneId lane{};
    int rank = 0;
    sim::SiteId site{};
  };

  // Call when all members have come. False if that has been an error.
  bool admit(sim::Engine& engine, const std::string& id, std::vector<Member> members);
  // The member has ended its communicator.
  void forget(sim::ContextId context, sim::LaneId lane);

 private:
  using Key = std::pair<sim::WorldId, std::string>;

  std::map<Key, std::pair<std::string, std::vector<Member>>> first_readers_;  // each with its id
  std::map<std::pair<sim::ContextId, sim::LaneId>, Key> keys_;
};

}  // namespace manyrank::fakecomm
