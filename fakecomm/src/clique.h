#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "manyrank/fakecomm/call.h"
#include "manyrank/sim/ids.h"
#include "orders/planner.h"
#include "payload.h"

namespace manyrank::fakecomm {

// A call that has started and waits for its partners. It lasts as long as its transfer is active.
struct Posted {
  sim::TransferId transfer;
  const Call* call = nullptr;
  const Split* split = nullptr;  // if the call is one
  std::span<const Call> group;   // all calls of its transfer
};

// Sends or receives that wait, by peer. A queue is removed when it becomes empty.
using PeerQueues = sim::RecyclingMap<int, sim::Fifo<Posted>>;

// See Connector.
enum class LinkState : std::uint8_t { unused, offered, confirmed };

struct Member {
  sim::ContextId context{};
  sim::LaneId lane{};
  int job_rank = 0;  // its name in findings
  int node = 0;
  int device = 0;
  sim::Fifo<Posted> collectives;
  PeerQueues sends;
  PeerQueues receives;
  bool failed = false;  // by a fault on demand
  bool is_finalized = false;
  bool has_left = false;

  std::vector<LinkState> links;  // by Link::index; empty until it has one
  bool is_in_ring_or_tree = false;
  sim::LaneId connecting_lane{};

  // See absent_ranks.h. Such a member has no context, and posts nothing.
  bool is_absent = false;
  int model = 0;  // its own rank, unless it is absent
  static Member absent(int job_rank) {
    return {.job_rank = job_rank, .device = -1, .is_absent = true};
  }

  // Null if it has posted none.
  [[nodiscard]] const Call* oldest_collective() const {
    return collectives.empty() ? nullptr : collectives.front().call;
  }
};

// A communicator as the network sees it: all of its members at once.
struct Clique {
  std::string name;
  std::vector<Member> members;
  Profile profile;
  // Once a member has dropped its calls, the others' no longer line up with its next ones.
  bool revoked = false;
  int arrived = 0;  // members with a collective posted
  std::uint64_t collectives_done = 0;
  std::uint64_t id = 0;
  bool has_failed_member = false;
  bool has_lost_member = false;  // one has left
  int nodes = 0;
  int in_ring_or_tree = 0;  // members
  Planner planner;
  int absent = 0;          // members
  std::vector<int> group;  // see Invitation; the members themselves, if that has none

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] int present() const { return size() - absent; }
  [[nodiscard]] int first_present() const {
    return static_cast<int>(std::ranges::find(members, false, &Member::is_absent) -
                            members.begin());
  }
  // " in group 'tp'", or nothing for the job's main communicator.
  [[nodiscard]] std::string where() const { return name.empty() ? "" : " in " + name; }
};

// One member's end of a communicator.
struct Endpoint {
  std::shared_ptr<Clique> clique;
  int rank = 0;

  [[nodiscard]] Member& member() const { return clique->members[rank]; }
};

}  // namespace manyrank::fakecomm
