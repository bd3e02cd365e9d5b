// A communicator once it is made: questions, registrations, ops, and its end.

#include "comm.h"

#include <algorithm>

#include "family.h"
#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/dropin/live_graphs.h"

using namespace manyrank::nccl;

std::shared_ptr<Comm> Comm::of(ncclComm_t handle) {
  require(handle != nullptr, "the communicator is null");
  auto comm = session().parts.get<Comms>().find(handle);
  require(comm != nullptr, "this is no communicator of this rank, or it has been destroyed");
  Caller::current().named_rank = comm->invitation.job_rank;
  return comm;
}

const manyrank::fakecomm::Communicator& Comm::ready() const {
  if (async_error != ncclSuccess) throw Error(async_error, "an earlier call on it has failed");
  if (formed) return *formed;
  throw Error(ncclInvalidArgument,
              "the communicator is not ready: end its group, or poll ncclCommGetAsyncError");
}

namespace {

manyrank::fakecomm::Connecting connecting_of(const Comm& comm) {
  using enum manyrank::fakecomm::Connecting;
  if (comm.shares_connections) return never;
  return comm.blocking ? holds_thread : in_background;
}

}  // namespace

void Comm::finish_forming() {
  const auto pending = std::exchange(forming, std::nullopt);
  if (!pending) return;
  formed = pending->finish();
  if (formed) formed->set_connecting(connecting_of(*this));
}

void Comm::release_peers() const {
  if (!formed) return;
  formed->set_connecting(manyrank::fakecomm::Connecting::never);  // so that it awaits no peer
  try {
    formed->finalize(session().site());
  } catch (const manyrank::sim::JobAborted&) {  // NOLINT(bugprone-empty-catch): its ending tells
  }
  formed->set_connecting(connecting_of(*this));
}

void Comm::leave_family() {
  if (std::exchange(is_in_family, false)) Families::get().remove();
}

namespace {

// From 2.26 on, NCCL waits for these graphs to be destroyed. A single rank's calls are plain
// copies, which do not refer to the communicator.
void warn_of_live_graphs(const Comm& comm) {
  if (comm.formed.value().size() == 1 || session().profile().version < 22600) return;
  auto& live = session().parts.get<manyrank::dropin::LiveGraphs>();
  if (std::ranges::any_of(comm.captures, [&](std::uint64_t id) { return live.contains(id); })) {
    manyrank::dropin::report_live_graph();
  }
}

void leave(Comm& comm, bool abort) {
  if (abort && comm.forming) return comm.forming->abort();
  comm.finish_forming();
  if (!comm.formed) return;
  if (abort) return comm.formed->abort();
  if (!comm.finalized) warn_of_live_graphs(comm);
  comm.formed->destroy(session().site());
}

void end_now(const std::shared_ptr<Comm>& comm, bool abort) {
  try {
    leave(*comm, abort);
  } catch (const manyrank::sim::JobAborted&) {
    // A program may clean up after an error that it has been told of.
    if (!std::exchange(Caller::current().saw_abort, true) && !abort) {
      comm->leave_family();
      throw;
    }
  }
  comm->leave_family();
}

void end(ncclComm_t handle, bool abort) {
  if (handle == nullptr) return;
  const auto comm = Comm::of(handle);
  session().parts.get<Comms>().take(handle);
  if (abort) return end_now(comm, abort);
  OpenGroup::get().add_ending({comm, [comm] { end_now(comm, /*abort=*/false); }});
}

// Registration only makes real NCCL faster, so there is nothing to do but check it.
void* enroll(ncclComm_t handle, void* buffer, std::size_t size) {
  const auto comm = Comm::of(handle);
  (void)comm->ready();
  if (buffer == nullptr || size == 0) return nullptr;
  const auto block = session().find(buffer);
  require(block ? size <= block->room_from(buffer) : session().is_on_card(buffer),
          "the buffer is not {} bytes of device memory", size);
  return *comm->registrations.insert(manyrank::dropin::new_handle()).first;
}

void withdraw(ncclComm_t handle, void* registration) {
  const auto comm = Comm::of(handle);
  if (registration != nullptr && comm->registrations.erase(registration) == 0) {
    throw Error(ncclInvalidUsage, "this is not registered with this communicator");
  }
}

}  // namespace

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    const auto self = Comm::of(comm);
    require(!self->finalized, "the communicator has been finalized already");
    OpenGroup::get().add_ending(
        {self, [formed = self->ready()] { formed.finalize(session().site()); }});
    warn_of_live_graphs(*self);
    self->finalized = true;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] { end(comm, /*abort=*/false); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] { end(comm, /*abort=*/true); });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    const auto self = Comm::of(comm);
    require(flags == NCCL_REVOKE_DEFAULT, "the flags must be 0");
    require(!self->revoked && !self->finalized, "the communicator is revoked or finalized already");
    self->ready().revoke();
    self->revoked = true;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return guarded_alone(__func__, [&] {
    const auto self = Comm::of(comm);
    output(state) = ncclRemoteError;  // stands if the job has ended
    if (self->forming && self->forming->is_ready()) self->finish_forming();
    self->must_be_polled = false;
    if (self->formed && self->formed->has_failed()) return;
    *state = self->formed && !self->formed->is_connecting() ? self->async_error : ncclInProgress;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return guarded_alone(__func__, [&] { output(count) = Comm::of(comm)->ready().size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded_alone(__func__, [&] { output(rank) = Comm::of(comm)->ready().rank(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded_alone(__func__, [&] { output(device) = Comm::of(comm)->ready().device(); });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t size, void** handle) {
  return guarded_alone(__func__, [&] { output(handle) = enroll(comm, buffer, size); });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded_alone(__func__, [&] { withdraw(comm, handle); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size,
                                    ncclWindow_t* window, int flags) {
  return guarded(__func__, [&] {
    output(window) = static_cast<ncclWindow_t>(enroll(comm, buffer, size));
    if ((flags & NCCL_WIN_COLL_SYMMETRIC) == 0) return;
    session().context().post(manyrank::sim::Notice{
        "symmetric windows were reduced in the usual order; NCCL has kernels of its own for them"});
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded_alone(__func__, [&] { withdraw(comm, window); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded_alone(__func__, [&] {
    const auto self = Comm::of(comm);
    (void)self->ready();
    require(op != nullptr && scalar != nullptr, "a pointer is null");
    require(raw(type) >= 0 && raw(type) < ncclNumTypes, "there is no type {}", raw(type));
    require(raw(residence) == 0 || raw(residence) == 1, "there is no residence {}", raw(residence));
    Comm::UserOp made{static_cast<manyrank::fakecomm::DataType>(type)};
    if (residence == ncclScalarDevice) {
      require(session().find(scalar) || session().is_on_card(scalar),
              "the scalar is not in device memory");
      made.scale_at = manyrank::sim::address_of(scalar);
    } else {
      std::memcpy(&made.scale, scalar, size_of(made.type));
    }
    self->ops[++self->last_op] = made;
    *op = static_cast<ncclRedOp_t>(self->last_op);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded_alone(__func__, [&] {
    require(Comm::of(comm)->ops.erase(raw(op)) == 1, "op {} is built in, or unknown", raw(op));
  });
}
