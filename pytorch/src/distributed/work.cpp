#include "distributed/work.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/program_view.h"
#include "device/runtime.h"
#include "distributed/copy_backs.h"
#include "distributed/gloo_work.h"
#include "distributed/timeout_error.h"

namespace manyrank::pytorch {

// A card's streams come below 0, apart from those of the communicators.
sim::Stream calling_stream(c10::DeviceIndex device) {
  return is_on_card() ? sim::Stream{0, -1 - card_stream().id()} : current_stream(device);
}

NcclWork::NcclWork(Details details, const WorkEvent& event)
    : Work(details.label.group->rank, op_type_of(details.label.method),
           event.title.empty() ? nullptr : event.title.c_str(), event.inputs),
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
  details_.progress->launched(details_.stream, end);
  if (const auto end_event = std::exchange(recordFunctionEndCallback_, nullptr)) end_event();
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

bool NcclWork::isSuccess() const {
  return !details_.progress->is_abandoned() && (!end_ || !job_context().has_failed(*end_));
}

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
  profile_wait(details_.label);
  order_current_stream();
  require_no_error();
  if (timeout != kNoTimeout) {
    await_end(timeout);
  } else if (details_.holds_host && details_.is_watchful) {
    await_end(details_.timeout);
  }
  if (details_.holds_host) job_context().synchronize(end());
  require_no_error();  // another thread may have aborted the communicator meanwhile
  if (end_) PendingCopyBacks::get().finish_before(*end_);
  return true;
}

void NcclWork::await_end(std::chrono::milliseconds timeout) {
  const bool is_expected = timeout < kLongTimeout && ProgramView::current()->may_catch();
  const auto start = std::chrono::steady_clock::now();
  try {
    if (job_context().synchronize_within(end(), {to_seconds(timeout), is_expected})) return;
  } catch (const sim::CommunicatorError& error) {
    C10_THROW_ERROR(DistBackendError, std::string("NCCL error: ") + error.what());
  }
  const auto waited = std::chrono::steady_clock::now() - start;
  const std::exception_ptr error =
      timeout_error(details_.label, details_.timeout,
                    std::chrono::duration_cast<std::chrono::milliseconds>(waited));
  {
    const std::lock_guard lock(mutex_);
    exception_ = error;
  }
  if (!details_.is_watchful) note_watchdog();
  details_.channel->abort_for_timeout();
  std::rethrow_exception(error);
}

// After an abort, the classic backend raises only for the very call that has timed out.
void NcclWork::require_no_error() {
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  if (!details_.progress->is_abandoned() || !is_nccl2(details_.label.group->kind)) return;
  TORCH_CHECK_WITH(DistBackendError, details_.channel->has_timed_out(), "NCCL operation failed");
  std::rethrow_exception(timeout_error(details_.label, details_.timeout, {}));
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
  try {
    if (is_on_card()) {
      for (const c10::Stream& stream : std::exchange(card_streams_, {})) stream.synchronize();
      return PendingCopyBacks::get().launch(std::exchange(group_, {}), works);
    }
    const sim::Event end = group_.launch();
    for (const auto& work : works) work->launched(end);
  } catch (const sim::CommunicatorError& error) {
    C10_THROW_ERROR(DistBackendError, std::string("NCCL error: ") + error.what());
  }
}

}  // namespace manyrank::pytorch
