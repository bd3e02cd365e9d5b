#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "manyrank/fakecomm/call.h"
#include "manyrank/fakecomm/profile.h"
#include "manyrank/fakecomm/staging.h"
#include "manyrank/sim/context.h"

namespace manyrank::fakecomm {

// What one rank says to form a communicator with others.
struct Invitation {
  std::string id;  // the same on all members, like ncclUniqueId
  int rank = 0;
  int size = 1;
  int device = 0;

  // These make findings precise, and may be left out.
  std::string name;          // such as "group 'tp'"; empty for a job's main communicator
  std::string purpose;       // the call that needs the communicator
  std::string world;         // as given to sim::Identify
  std::vector<int> members;  // each member's rank in that world

  int job_rank = -1;  // its name in findings, if not its context's rank

  Profile profile;
  bool shares_device = false;  // with other members, on purpose
  double timeout = 0;          // see set_timeout()

  std::vector<int> group;  // like `members`, if it serves only two ranks of a process group

  static auto fields(auto& self) {
    return std::tie(self.id, self.rank, self.size, self.device, self.name, self.purpose, self.world,
                    self.members, self.job_rank, self.profile, self.shares_device, self.group);
  }
};

// NCCL connects a communicator at its first collective, and a member to a peer at the first send
// and at the first receive. That needs the CPUs of the other members.
enum class Connecting : std::uint8_t {
  holds_thread,   // until they have come
  in_background,  // as on a non-blocking communicator
  never,          // the communicator is not NCCL's, or shares its connections with another
};

class Connections;

// One rank's handle on a communicator. Its calls run in order, whatever their streams.
// Misuse that NCCL would refuse throws std::invalid_argument, and an order of reduction that
// cannot be simulated UnsupportedOrder.
class Communicator {
 public:
  static constexpr int kNoColor = -1;

  class Forming;

  // Holds the thread until all members have come.
  Communicator(sim::Context& context, const Invitation& invitation, sim::SiteId site = {});

  // A collective that holds the thread. Ranks of one color form a communicator, ordered by key
  // and then by their rank here. kNoColor gets none. A dry run that has not all ranks needs
  // `members`, which are the child's, in its order, as ranks of this communicator.
  [[nodiscard]] std::optional<Communicator> split(int color, int key, std::string name = {},
                                                  sim::SiteId site = {},
                                                  std::vector<int> members = {}) const;
  // These two do the same without holding the thread, which can so drive several members.
  static Forming begin_open(sim::Context& context, const Invitation& invitation, sim::SiteId site);
  [[nodiscard]] Forming begin_split(int color, int key, std::string name, sim::SiteId site,
                                    std::vector<int> members = {}) const;

  // Queues the call on the stream, and returns the point after it.
  sim::Event run(sim::Stream stream, Call call) const;  // NOLINT(modernize-use-nodiscard)
  // Holds the thread until this rank's calls have finished.
  void drain(sim::SiteId site = {}) const;
  // The same, after which no member that destroys the communicator waits for this one. From
  // NCCL 2.32 on, this and destroy() wait for the members of the same node.
  void finalize(sim::SiteId site = {}) const;
  // Drains, and leaves. It may wait for members of its own node; see docs/cpp.md.
  void destroy(sim::SiteId site = {}) const;
  // Leaves at once. Unfinished calls end without moving data.
  void abort() const;
  // Ends unfinished calls likewise, but stays: the members can still split it.
  void revoke() const;

  void set_connecting(Connecting mode) const;
  // Whether it is still connecting in the background.
  [[nodiscard]] bool is_connecting() const;

  // The program's own timeout for each call, in seconds; 0 is none. See sim::LimitLane.
  void set_timeout(double seconds) const;

  // Whether a fault on demand keeps one of this rank's calls from finishing.
  [[nodiscard]] bool has_failed() const { return context_->has_failed(lane_); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int device() const { return device_; }

 private:
  friend class Group;

  Communicator() = default;

  void cancel_calls() const;

  sim::Context* context_ = nullptr;
  sim::LaneId lane_{};
  int rank_ = 0;
  int size_ = 0;
  int device_ = 0;
  int nodes_ = 0;
  std::shared_ptr<const Profile> profile_;
  std::shared_ptr<Connections> connections_;  // null until it has formed
};

// A communicator that still waits for members.
class Communicator::Forming {
 public:
  [[nodiscard]] bool is_ready() const;
  // Holds the thread until it is. Empty for kNoColor. Call once.
  [[nodiscard]] std::optional<Communicator> finish() const;
  // Gives up opening.
  void abort() const { future_.abort(); }

 private:
  friend class Communicator;

  Communicator future_;
  double timeout_ = 0;
  sim::Ticket ticket_{};
  sim::SiteId site_{};
};

// Calls that start together and progress as a whole, as between ncclGroupStart and ncclGroupEnd.
// Their streams wait for each other.
class Group {
 public:
  void add(const Communicator& communicator, sim::Stream stream, Call call);
  // Begins the connections that the calls lack, without holding the thread. A thread with several
  // groups does this for all of them before it launches one.
  void begin_connecting();
  // Holds the thread while it connects, queues the calls, empties the group, and returns the point
  // after them. Throws sim::CommunicatorError if another thread aborts the connecting.
  sim::Event launch();
  // The same two for a caller that needs no event, and keeps its Call and its Group for the next
  // time. Within one process, the call then reaches the engine with no allocation.
  void add_copy(const Communicator& communicator, sim::Stream stream, const Call& call);
  void launch_and_reuse();
  // Makes the calls so far use copies in host memory, which are yet to be fetched. Null if there
  // are no calls.
  [[nodiscard]] std::unique_ptr<Staging> stage();
  [[nodiscard]] const sim::Transfer& transfer() const { return transfer_; }
  // See sim::Transfer.
  void allow_timing_only() { transfer_.may_be_timing_only = true; }

 private:
  // Checks the call in the next free slot, and adds it unless it is void.
  void admit(const Communicator& communicator, sim::Stream stream);
  void connect();
  // Encodes the calls if the engine is in another process.
  void prepare_payload();
  void clear();

  sim::Context* context_ = nullptr;
  sim::Transfer transfer_;  // its object has the calls
  std::vector<std::shared_ptr<Connections>> unconnected_;
  std::vector<sim::Ticket> connecting_;
};

}  // namespace manyrank::fakecomm
