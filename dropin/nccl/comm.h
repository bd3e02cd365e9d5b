#pragma once

#include <functional>
#include <set>

#include "api.h"
#include "manyrank/fakecomm/communicator.h"

namespace manyrank::nccl {

// What an ncclComm_t stands for. As in NCCL, one thread uses it at a time.
struct Comm {
  struct UserOp {
    fakecomm::DataType type{};
    kernels::ElementBits scale = 0;
    sim::Address scale_at{};
  };

  fakecomm::Invitation invitation;
  bool blocking = true;
  bool shares_connections = false;  // with its parent or its children
  bool must_be_polled = false;      // its last calls have returned ncclInProgress
  std::optional<fakecomm::Communicator::Forming> forming;
  std::optional<fakecomm::Communicator> formed;
  ncclResult_t async_error = ncclSuccess;
  bool finalized = false;
  bool revoked = false;
  bool is_in_family = true;  // see Families
  int children = 0;
  std::map<std::string, int> shrinks;  // by the list of excluded ranks
  std::map<int, UserOp> ops;
  int last_op = ncclNumOps;
  std::set<void*> registrations;
  std::set<std::uint64_t> captures;  // the ids of those that have recorded a call on it

  // Throws for a null or destroyed handle.
  static std::shared_ptr<Comm> of(ncclComm_t handle);
  // Throws if it is still being created, or has a stored error.
  [[nodiscard]] const fakecomm::Communicator& ready() const;
  // Holds the thread until it has formed.
  void finish_forming();
  // Lets the members that end it go on, without waiting for them.
  void release_peers() const;
  // Call once it has been destroyed, or has failed to form.
  void leave_family();
};

using Comms = dropin::Handles<Comm>;

// This thread's calls since the outermost ncclGroupStart. A lone call is a group of one.
class OpenGroup {
 public:
  // The creation of a communicator. All of a group's begin before any of them holds the thread.
  struct Creation {
    std::function<void()> begin;
    std::function<void()> finish;  // empty if it is non-blocking
    std::function<void()> fail;    // called for all of a group's, if the group fails
  };

  // A destroy or a finalize. NCCL runs those of a group side by side, at its end.
  struct Ending {
    std::shared_ptr<Comm> comm;
    std::function<void()> finish;
  };

  static OpenGroup& get() { return Caller::current().parts.get<OpenGroup>(); }

  void start();
  ncclResult_t end();
  [[nodiscard]] bool is_open() const { return depth_ > 0; }
  void spoil(ncclResult_t error);

  ncclResult_t add(Creation creation);
  void add_ending(Ending ending);
  // The call to fill in next. It has the buffers of an earlier one, so that it need not allocate.
  fakecomm::Call& blank_call();
  ncclResult_t add(const std::shared_ptr<Comm>& comm, sim::Stream stream,
                   const fakecomm::Call& call);

 private:
  ncclResult_t launch_if_alone();
  ncclResult_t launch();
  void fail_creations() const;
  void run_endings();
  void launch_on_card(sim::CardShare& share);

  fakecomm::Call call_;
  fakecomm::Group lone_call_;

  int depth_ = 0;
  ncclResult_t error_ = ncclSuccess;
  std::vector<Creation> creations_;
  std::vector<Ending> endings_;
  std::map<int, fakecomm::Group> by_device_;
  // Sends to oneself, less receives from oneself.
  std::map<std::shared_ptr<Comm>, int> self_balance_;
  std::set<std::shared_ptr<Comm>> non_blocking_;  // those with calls that NCCL queues on a thread
};

}  // namespace manyrank::nccl
