#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "manyrank/fakecomm/communicator.h"

namespace manyrank::pytorch {

inline double to_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

// How far one call has come, as PyTorch's watchdog would see it. Thread-safe.
class CallProgress {
 public:
  void launched(sim::Stream stream, const sim::Event& end);
  // Unlike Work::isCompleted(), this does not order the program's ops after the call.
  [[nodiscard]] bool has_finished();
  // Its communicator is about to be aborted.
  void abandon_unless_finished();
  [[nodiscard]] bool is_abandoned() const { return state_ == State::abandoned; }

 private:
  enum class State : std::uint8_t { unlaunched, launched, finished, abandoned };

  sim::Stream stream_;
  sim::Ticket ticket_{};
  std::atomic<State> state_ = State::unlaunched;
};

// A communicator, with what PyTorch keeps beside it. Thread-safe.
class Channel {
 public:
  // `timeout` is the one that the communicator has already.
  Channel(fakecomm::Communicator communicator, std::chrono::milliseconds timeout);

  [[nodiscard]] const fakecomm::Communicator& communicator() const { return communicator_; }
  // For asynchronous calls.
  [[nodiscard]] sim::Stream stream() const { return stream_; }

  // For the calls that follow. Zero is none.
  void set_timeout(std::chrono::milliseconds timeout);
  std::shared_ptr<CallProgress> begin_call();

  // Only the first of these two that is called has an effect.
  void destroy();
  void abort();
  void abort_for_timeout();
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] bool has_timed_out() const { return has_timed_out_; }

 private:
  fakecomm::Communicator communicator_;
  sim::Stream stream_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> has_timed_out_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<CallProgress>> calls_;
};

using ChannelPtr = std::shared_ptr<Channel>;

// Extensions of a group's timeout. Each lasts until the first call after it has finished.
// Thread-safe.
class EphemeralTimeouts {
 public:
  void add(std::chrono::milliseconds time);
  // The sum of those that still last.
  std::chrono::milliseconds total();
  void note_call(const std::shared_ptr<CallProgress>& call);

 private:
  struct Extension {
    std::chrono::milliseconds time;
    std::shared_ptr<CallProgress> first_call;
  };

  std::mutex mutex_;  // never held while the thread is
  std::vector<Extension> extensions_;
};

}  // namespace manyrank::pytorch
