#include "distributed/work.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/runtime.h"

namespace manyrank::pytorch {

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
  for (const Tensors* tensors : {&details_.results, &details_.kept}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.defined() && tensor.has_storage())
        record_stream(tensor.storage().data(), details_.stream);
    }
  }
}

void NcclWork::launched(const sim::Event& end) {
  // The future records its events on the current stream.
  const c10::StreamGuard on_stream(to_torch(details_.stream));
  if (details_.afterwards) std::exchange(details_.afterwards, {})();
  end_ = end;
  end_->include(job_context().record(details_.stream));
  future_->markCompleted(c10::IValue(details_.results));
}

const sim::Event& NcclWork::end() const {
  if (!end_) C10_THROW_ERROR(Error, "This work belongs to a batch that has not ended yet");
  return *end_;
}

bool NcclWork::isCompleted() { return end_ && (job_context().query(*end_) || !isSuccess()); }
bool NcclWork::isSuccess() const { return !end_ || !job_context().has_failed(*end_); }

void NcclWork::synchronize() {
  // Inside a batch, a synchronous call is on the current stream and needs no order.
  if (!end_) return;
  job_context().wait(current_stream(static_cast<c10::DeviceIndex>(details_.stream.device)), *end_);
  {
    const std::lock_guard lock(mutex_);
    is_waited_for_ = true;
    details_.kept.clear();
  }
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<NcclWork>::unsafe_reclaim_from_nonowning(this));
  }
}

bool NcclWork::wait(std::chrono::milliseconds timeout) {
  synchronize();
  try {
    if ((details_.holds_host && details_.is_watchful) || timeout != kNoTimeout)
      job_context().synchronize_or_fail(end());
  } catch (const sim::CommunicatorError& error) {
    C10_THROW_ERROR(DistBackendError, std::string("NCCL error: ") + error.what());
  }
  if (details_.holds_host) job_context().synchronize(end());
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
  begin();
  end();
}

void Batch::end(c10::intrusive_ptr<NcclWork> whole) {
  TORCH_CHECK(is_open(), "There is no batch of NCCL calls to end");
  if (whole) works_.push_back(std::move(whole));
  if (--depth_ > 0) return;
  const auto works = std::exchange(works_, {});
  const sim::Event end = group_.launch();
  for (const auto& work : works) work->launched(end);
}

}  // namespace manyrank::pytorch
