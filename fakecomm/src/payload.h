#pragma once

// What a Communicator puts into a transfer for the network to read.

#include <variant>

#include "common/recycling.h"
#include "manyrank/fakecomm/communicator.h"
#include "manyrank/fakecomm/host_calls.h"

namespace manyrank::fakecomm {

// The new communicator is the transfer's lane. Answered with a Place.
struct Open {
  Invitation invitation;
  int node = 0;
  int device = -1;                // its number on the node, unless it is shared
  std::string channel_variables;  // the text of those that set its channels
  static auto fields(auto& self) {
    return std::tie(self.invitation, self.node, self.device, self.channel_variables);
  }
};

// The parent is the transfer's lane. Answered with a Place.
struct Split {
  int color = 0;
  int key = 0;
  sim::LaneId child{};
  std::string name;
  std::vector<int> members;  // see Communicator::split
  static auto fields(auto& self) {
    return std::tie(self.color, self.key, self.child, self.name, self.members);
  }
};

struct Place {
  int rank = 0;
  int size = 0;
  int nodes = 0;
};

// Comes before calls that lack a connection; see Connector. If it holds the thread, it has a result
// unless it is cancelled.
struct Connect {
  sim::LaneId communicator{};
  std::vector<Call> calls;
  std::uint64_t collectives_before = 0;  // that the member has made on the communicator
  bool holds_thread = true;
  static auto fields(auto& self) {
    return std::tie(self.communicator, self.calls, self.collectives_before, self.holds_thread);
  }
};

struct Revoke {};

// If one of these two has a result, the member must go on with a Depart.
struct Finalize {
  bool may_wait = false;
};
struct Close {
  bool may_wait = false;
};

// See Departures. It is on no lane.
struct Depart {
  sim::LaneId communicator{};
};

// The member's later steps name it by `handle`.
struct JoinGloo {
  sim::LaneId handle{};
  GlooGroup group;
  static auto fields(auto& self) { return std::tie(self.handle, self.group); }
};

struct StepGloo {
  sim::LaneId handle{};
  GlooStep step{};
  GlooCall call;
  static auto fields(auto& self) { return std::tie(self.handle, self.step, self.call); }
};

// See OpenWait.
struct BeginWait {
  std::string what;
  sim::SiteId site{};
  GlooGroup group;
  static auto fields(auto& self) { return std::tie(self.what, self.site, self.group); }
};

using Payload = std::variant<Open, Split, std::vector<Call>, Revoke, Close, JoinGloo, StepGloo,
                             BeginWait, Connect, Finalize, Depart>;

// Within one process, a transfer has its calls as this object, and no payload.
using CallList = sim::RecyclingList<Call>;

}  // namespace manyrank::fakecomm
