#include "distributed/copy_backs.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

// Through PyTorch, which has the only CUDA runtime that this process is sure to have.
fakecomm::Staging::Copy copy_between(at::Device to_device, at::Device from_device) {
  return [=](void* to, const void* from, std::size_t size) {
    const at::DisableRecordFunctionGuard unobserved;
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
    const auto bytes_at = [&](const void* data, at::Device device) {
      return at::from_blob(const_cast<void*>(data), {static_cast<std::int64_t>(size)}, nullptr,
                           at::TensorOptions(at::kByte).device(device), device);
    };
    bytes_at(to, to_device).copy_(bytes_at(from, from_device));
  };
}

at::Device the_card() { return {at::kCUDA, 0}; }

}  // namespace

c10::Stream card_stream() { return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(the_card()); }

PendingCopyBacks& PendingCopyBacks::get() {
  static auto* const instance = new PendingCopyBacks;
  return *instance;
}

void PendingCopyBacks::launch(fakecomm::Group group, const Works& works) {
  forget_finished_sends();
  finish_if([&](const StagedCall& earlier) {
    return earlier.staging->changes(group.transfer().accesses);
  });
  const auto call = std::make_shared<StagedCall>();
  call->works = works;
  call->staging = group.stage();
  if (call->staging) call->staging->fetch(copy_between(at::kCPU, the_card()));
  call->end = group.launch();
  for (const auto& work : works) work->launched(call->end);

  const bool has_output = call->staging && call->staging->has_output();
  if (call->staging) {
    const std::lock_guard lock(mutex_);
    (has_output ? with_output_ : sends_).push_back(call);
  }
  for (const auto& work : works) {
    if (!has_output) work->complete();
    // The next kernel may follow a synchronous call with no wait(). A watchful one always gets it.
    if (work->details().stream.index < 0 && !work->details().is_watchful) finish_before(call->end);
  }
}

void PendingCopyBacks::finish_before(const sim::Event& event) {
  finish_if([&](const StagedCall& call) { return event.covers(call.end); });
}

void PendingCopyBacks::finish_all() {
  finish_if([](const StagedCall&) { return true; });
}

void PendingCopyBacks::finish_if(const std::function<bool(const StagedCall&)>& is_due) {
  if (!is_on_card()) return;
  std::unique_lock lock(mutex_);
  const StagedCalls calls = with_output_;
  lock.unlock();
  for (const std::shared_ptr<StagedCall>& call : calls) {
    if (!is_due(*call)) continue;
    job_context().catch_up(call->end);
    std::call_once(call->has_finished, [&] {
      call->staging->land(copy_between(the_card(), at::kCPU));
      for (const auto& work : call->works) work->complete();
      card_stream().synchronize();  // so that they are there for every stream
    });
    const std::lock_guard relocked(mutex_);
    with_output_.remove(call);
  }
}

void PendingCopyBacks::forget_finished_sends() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (sends_.empty()) return;
    const std::shared_ptr<StagedCall> oldest = sends_.front();
    lock.unlock();
    if (!job_context().query(oldest->end)) return;
    const std::lock_guard relocked(mutex_);
    sends_.remove(oldest);
  }
}

}  // namespace manyrank::pytorch
