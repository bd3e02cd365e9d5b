#include <algorithm>

#include "comm.h"

namespace manyrank::nccl {

void OpenGroup::start() {
  if (depth_++ == 0) Caller::current().open_group = Caller::current().return_address;
}

ncclResult_t OpenGroup::end() {
  if (depth_ == 0) throw Error(ncclInvalidUsage, "there is no ncclGroupStart to end");
  if (--depth_ == 0) Caller::current().open_group = nullptr;
  return launch_if_alone();
}

void OpenGroup::spoil(ncclResult_t error) {
  if (is_open()) error_ = error;
}

ncclResult_t OpenGroup::add(Creation creation) {
  require(creations_.empty() || !creations_.front().finish == !creation.finish,
          "a group cannot mix blocking and non-blocking communicators");
  creations_.push_back(std::move(creation));
  return launch_if_alone();
}

void OpenGroup::add_ending(Ending ending) {
  if (!is_open()) return ending.finish();
  endings_.push_back(std::move(ending));
}

void OpenGroup::run_endings() {
  const std::vector<Ending> endings = std::exchange(endings_, {});
  for (const Ending& ending : endings) ending.comm->release_peers();
  std::exception_ptr failure;
  for (const Ending& ending : endings) {
    try {
      ending.finish();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

fakecomm::Call& OpenGroup::blank_call() {
  static const auto* const blank = new fakecomm::Call();  // exit handlers make calls too
  return call_ = *blank;  // a copy keeps the buffers, where a move would not
}

ncclResult_t OpenGroup::add(const std::shared_ptr<Comm>& comm, sim::Stream stream,
                            const fakecomm::Call& call) {
  const fakecomm::Communicator& communicator = comm->ready();
  const bool to_self = is_p2p(call.op) && call.peer == communicator.rank();
  if (!is_open() && !to_self && comm->blocking && session().context().card() == nullptr) {
    lone_call_.add_copy(communicator, stream, call);
    lone_call_.launch_and_reuse();
    return ncclSuccess;
  }
  const int change = call.op == fakecomm::Op::send ? 1 : -1;
  by_device_[communicator.device()].add_copy(communicator, stream, call);
  self_balance_[comm] += to_self ? change : 0;
  if (!comm->blocking && (is_p2p(call.op) || (call.count != 0 && communicator.size() > 1))) {
    non_blocking_.insert(comm);
  }
  return launch_if_alone();
}

ncclResult_t OpenGroup::launch_if_alone() {
  if (is_open()) return ncclSuccess;
  OpenGroup group = std::exchange(*this, {});
  try {
    const ncclResult_t result = group.launch();
    group.run_endings();
    return result;
  } catch (...) {
    group.fail_creations();
    group.run_endings();
    throw;
  }
}

void OpenGroup::fail_creations() const {
  for (const Creation& creation : creations_) {
    if (creation.fail) creation.fail();
  }
}

// The program's next kernel goes straight to the real runtime, and must find the calls on its
// stream. So the host waits here until they are matched. A process's buffers pass through host
// memory, since the engine is in another process.
void OpenGroup::launch_on_card(sim::CardShare& share) {
  const auto copy = std::bind_front(&sim::CardShare::copy_now, &share);
  std::vector<sim::Stream> streams;
  std::vector<std::unique_ptr<fakecomm::Staging>> stagings;
  for (auto& [device, group] : by_device_) {
    std::ranges::copy(group.transfer().streams, std::back_inserter(streams));
    if (auto staging = session().rank() ? nullptr : group.stage()) {
      for (const sim::Stream stream : group.transfer().streams)
        session().context().synchronize(stream);
      staging->fetch(copy);
      stagings.push_back(std::move(staging));
    }
    group.launch();
  }
  for (const sim::Stream stream : streams) session().context().catch_up(stream);
  for (const auto& staging : stagings) staging->land(copy);
}

ncclResult_t OpenGroup::launch() {
  if (error_ != ncclSuccess) {
    for (const auto& [comm, balance] : self_balance_) {
      if (!comm->blocking) comm->async_error = error_;
    }
    fail_creations();
    return error_;
  }
  if (!creations_.empty() && !self_balance_.empty()) {
    throw Error(ncclInvalidUsage, "a group cannot both create a communicator and communicate");
  }
  if (std::ranges::any_of(self_balance_, [](const auto& entry) { return entry.second != 0; })) {
    throw Error(ncclInvalidUsage, "a send to oneself needs its receive in the same group");
  }
  for (auto& [device, group] : by_device_) {
    group.allow_timing_only();
    group.begin_connecting();
  }
  if (!by_device_.empty() && session().context().card() != nullptr) {
    launch_on_card(*session().context().card());
  } else {
    for (auto& [device, group] : by_device_) group.launch();
  }
  for (const Creation& creation : creations_) creation.begin();
  for (const Creation& creation : creations_) {
    if (!creation.finish) return ncclInProgress;
    creation.finish();
  }
  for (const std::shared_ptr<Comm>& comm : non_blocking_) comm->must_be_polled = true;
  return non_blocking_.empty() ? ncclSuccess : ncclInProgress;
}

}  // namespace manyrank::nccl

using namespace manyrank::nccl;

ncclResult_t ncclGroupStart() {
  return guarded(__func__, [] { OpenGroup::get().start(); });
}

ncclResult_t ncclGroupEnd() {
  return guarded(__func__, [] { return OpenGroup::get().end(); });
}
