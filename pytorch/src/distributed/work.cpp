#include "distributed/work.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/runtime.h"
#include "distributed/copy_backs.h"

namespace manyrank::pytorch {

// A card's streams come below 0, apart from those of the communicators.
sim::Stream calling_stream(c10::DeviceIndex device) {
  return is_on_card() ? sim::Stream{0, -1 - card_stream().id()} : current_stream(device);
}

NcclWork::NcclWork(int rank, c10d::OpType type, Details details)
    : Work(rank, type),
      details_(std::move(details)),
      future_(c10::make_intrusive<c10::ivalue::Future>(
          c10::ListType::ofTensors(), std::vector{to_torch(details_.stream).device()})) {}

// ProcessGroupNCCL keeps the tensors of a dropped handle until its call has finished.
NcclWork::~NcclWork() {
  if (!is_waited_for_) protect_tensors();
}

void NcclWork::protect_tensors() const {
  if (is_on_card()) return;  // PendingCopyBacks keeps them
  for (const Tensors* tensors : {&details_.results, &details_.kept}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.defined() && tensor.has_storage())
        record_stream(tensor.storage().data(), details_.stream);
    }
  }
}

void NcclWork::launched(const sim::Event& end) {
  end_ = end;
  if (!is_on_card()) {
    const c10::StreamGuard on_stream(to_torch(details_.stream));
    complete();
    details_.afterwards = {};
  }
  end_.value().include(job_context().record(details_.stream));
}

// The future records its events on the current stream.
void NcclWork::complete() {
  if (details_.afterwards) details_.afterwards();
  future_->markCompleted(c10::IValue(details_.results));
}

c10::intrusive_ptr<c10::ivalue::Future> NcclWork::getFuture() {
  if (end_) PendingCopyBacks::get().finish_before(*end_);
  return future_;
}

const sim::Event& NcclWork::end() const {
  if (!end_) C10_THROW_ERROR(Error, "This work belongs to a batch that has not ended yet");
  return *end_;
}

bool NcclWork::isCompleted() {
  if (!end_ || !job_context().query(*end_)) return !isSuccess();
  PendingCopyBacks::get().finish_before(*end_);
  return true;
}

bool NcclWork::isSuccess() const { return !end_ || !job_context().has_failed(*end_); }

void NcclWork::synchronize() {
  order_current_stream();
  if (end_) PendingCopyBacks::get().finish_before(*end_);
}

void NcclWork::order_current_stream() {
  // Inside a batch, a synchronous call is on the current stream and needs no order.
  if (!end_) return;
  job_context().wait(calling_stream(static_cast<c10::DeviceIndex>(details_.stream.device)), *end_);
  {
    const std::lock_guard lock(mutex_);
    is_waited_for_ = true;
    if (!is_on_card()) details_.kept.clear();
  }
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<NcclWork>::unsafe_reclaim_from_nonowning(this));
  }
}

bool NcclWork::wait(std::chrono::milliseconds timeout) {
  order_current_stream();
  try {
    if ((details_.holds_host && details_.is_watchful) || timeout != kNoTimeout)
      job_context().synchronize_or_fail(end());
  } catch (const sim::CommunicatorError& error) {
    C10_THROW_ERROR(DistBackendError, std::string("NCCL error: ") + error.what());
  }
  if (details_.holds_host) job_context().synchronize(end());
  if (end_) PendingCopyBacks::get().finish_before(*end_);
  return true;
}

Batch& Batch::of_this_thread() {
  static thread_local Batch batch;
  return batch;
}

void Batch::add(const fakecomm::Communicator& communicator, std::vector<fakecomm::Call> calls,
                c10::intrusive_ptr<NcclWork> work) {
  try {
    for (fakecomm::Call& call : calls) {
      group_.add(communicator, work->details().stream, std::move(call));
    }
  } catch (const std::logic_error& error) {
    if (!is_open()) group_ = {};
    C10_THROW_ERROR(DistBackendError, std::string("NCCL error: ") + error.what());
  }
  works_.push_back(std::move(work));
  if (is_on_card()) card_streams_.push_back(card_stream());
  begin();
  end();
}

void Batch::end(c10::intrusive_ptr<NcclWork> whole) {
  TORCH_CHECK(is_open(), "There is no batch of NCCL calls to end");
  if (whole) works_.push_back(std::move(whole));
  if (--depth_ > 0) return;
  const auto works = std::exchange(works_, {});
  if (is_on_card()) {
    for (const c10::Stream& stream : std::exchange(card_streams_, {})) stream.synchronize();
    return PendingCopyBacks::get().launch(std::exchange(group_, {}), works);
  }
  const sim::Event end = group_.launch();
  for (const auto& work : works) work->launched(end);
}

}  // namespace manyrank::pytorch
