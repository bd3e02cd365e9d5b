#include "distributed/channel.h"

#include "device/runtime.h"
#include "distributed/copy_backs.h"

namespace manyrank::pytorch {

void CallProgress::launched(sim::Stream stream, const sim::Event& end) {
  stream_ = stream;
  ticket_ = end.last_of(stream).ticket;
  state_ = State::launched;
}

bool CallProgress::has_finished() {
  if (state_ != State::launched) return state_ == State::finished;
  sim::Event transfer;  // with no step, so that it says nothing of the ops before it
  transfer.include(stream_, ticket_);
  try {
    // The first answer about a transfer is always "no".
    const bool is_known = job_context().query(transfer);
    if (is_known || job_context().query(transfer)) state_ = State::finished;
  } catch (const sim::JobAborted&) {  // NOLINT(bugprone-empty-catch): it never will
  }
  return state_ == State::finished;
}

void CallProgress::abandon_unless_finished() {
  if (!has_finished()) state_ = State::abandoned;
}

Channel::Channel(fakecomm::Communicator communicator, std::chrono::milliseconds timeout)
    : communicator_(std::move(communicator)),
      stream_(private_stream(static_cast<c10::DeviceIndex>(communicator_.device()))),
      timeout_(timeout) {}

void Channel::set_timeout(std::chrono::milliseconds timeout) {
  if (timeout_.exchange(timeout) != timeout) communicator_.set_timeout(to_seconds(timeout));
}

std::shared_ptr<CallProgress> Channel::begin_call() {
  auto call = std::make_shared<CallProgress>();
  const std::lock_guard lock(mutex_);
  if (calls_.size() == calls_.capacity()) {
    std::erase_if(calls_, [](const auto& known) { return known.expired(); });
    calls_.reserve(2 * calls_.size());
  }
  calls_.push_back(call);
  return call;
}

void Channel::destroy() {
  if (is_closed_.exchange(true)) return;
  set_timeout({});
  communicator_.destroy();
  PendingCopyBacks::get().finish_before(job_context().record(stream_));
}

void Channel::abort() {
  if (is_closed_.exchange(true)) return;
  std::unique_lock lock(mutex_);
  const auto calls = std::exchange(calls_, {});
  lock.unlock();
  for (const auto& known : calls) {
    if (const auto call = known.lock()) call->abandon_unless_finished();
  }
  set_timeout({});
  communicator_.abort();
}

void Channel::abort_for_timeout() {
  has_timed_out_ = true;
  abort();
}

void EphemeralTimeouts::add(std::chrono::milliseconds time) {
  const std::lock_guard lock(mutex_);
  extensions_.push_back({time, nullptr});
}

std::chrono::milliseconds EphemeralTimeouts::total() {
  std::unique_lock lock(mutex_);
  const std::vector<Extension> extensions = extensions_;
  lock.unlock();
  std::chrono::milliseconds sum{};
  for (const auto& [time, first_call] : extensions) {
    if (!first_call || !first_call->has_finished()) {
      sum += time;
    } else {
      const std::lock_guard relocked(mutex_);
      std::erase_if(extensions_, [call = first_call.get()](const Extension& one) {
        return one.first_call.get() == call;
      });
    }
  }
  return sum;
}

void EphemeralTimeouts::note_call(const std::shared_ptr<CallProgress>& call) {
  const std::lock_guard lock(mutex_);
  for (Extension& extension : extensions_) {
    if (!extension.first_call) extension.first_call = call;
  }
}

}  // namespace manyrank::pytorch
