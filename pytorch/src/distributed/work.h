#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "distributed/calls.h"
#include "distributed/channel.h"
#include "distributed/profiling.h"

namespace manyrank::pytorch {

// The current stream, as the job's context knows it.
sim::Stream calling_stream(c10::DeviceIndex device);

// The handle of queued calls. As with NCCL, wait() only orders the current stream after them, and
// the future is complete from the start: using its value does the same. On a card both hold
// the host instead; see copy_backs.h.
class NcclWork final : public c10d::Work {
 public:
  struct Details {
    sim::Stream stream;
    Tensors results;
    Tensors kept;  // alive until wait(), so that their memory is not reused early
    std::function<void()> afterwards;  // ops that follow the calls on their stream
    bool holds_host = false;
    bool is_watchful = false;  // holding the host, it raises after a failure or after `timeout`
    std::chrono::milliseconds timeout{};
    CallLabel label;
    ChannelPtr channel;
    std::shared_ptr<CallProgress> progress;
  };

  NcclWork(Details details, const WorkEvent& event);
  ~NcclWork() override;

  // The calls have been queued, and `end` is the point after them.
  void launched(const sim::Event& end);
  // Their results are where the current stream finds them.
  void complete();
  // As record_stream does, for all its tensors.
  void protect_tensors() const;
  [[nodiscard]] const Details& details() const { return details_; }

  bool isCompleted() override;
  bool isSuccess() const override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override { details_.channel->abort(); }
  Tensors result() override { return details_.results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return details_.label.sequence; }
  // Older releases do not declare it.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  std::chrono::milliseconds getTimeout() const { return details_.timeout; }

 private:
  [[nodiscard]] const sim::Event& end() const;
  void order_current_stream();
  // Holds the thread for the calls. If the timeout passes, aborts their communicator and throws.
  void await_end(std::chrono::milliseconds timeout);
  void require_no_error();

  Details details_;
  std::optional<sim::Event> end_;
  bool is_waited_for_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// The calls that this thread has made since the outermost begin(), like NCCL's open group.
class Batch {
 public:
  static Batch& of_this_thread();

  void begin() { ++depth_; }
  // `whole`, if given, stands for all the calls.
  void end(c10::intrusive_ptr<NcclWork> whole = {});
  [[nodiscard]] bool is_open() const { return depth_ > 0; }

  // Launches at once unless a batch is open.
  void add(const fakecomm::Communicator& communicator, std::vector<fakecomm::Call> calls,
           c10::intrusive_ptr<NcclWork> work);

 private:
  int depth_ = 0;
  fakecomm::Group group_;
  std::vector<c10::intrusive_ptr<NcclWork>> works_;
  std::vector<c10::Stream> card_streams_;  // that were current at a call
};

}  // namespace manyrank::pytorch
