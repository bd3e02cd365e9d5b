#include "distributed/landings.h"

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

Landings& Landings::get() {
  static auto* const instance = new Landings;
  return *instance;
}

void Landings::launch(fakecomm::Group group, const Works& works) {
  forget_finished_sends();
  land_if(
      [&](const Flight& earlier) { return earlier.staging->changes(group.transfer().accesses); });
  const auto flight = std::make_shared<Flight>();
  flight->works = works;
  flight->staging = group.stage();
  if (flight->staging) flight->staging->fetch(copy_between(at::kCPU, the_card()));
  flight->end = group.launch();
  for (const auto& work : works) work->launched(flight->end);

  const bool has_output = flight->staging && flight->staging->has_output();
  if (flight->staging) {
    const std::lock_guard lock(mutex_);
    (has_output ? flights_ : sends_).push_back(flight);
  }
  for (const auto& work : works) {
    if (!has_output) work->complete();
    // The next kernel may follow a synchronous call with no wait(). A watchful one always gets it.
    if (work->details().stream.index < 0 && !work->details().is_watchful) land_before(flight->end);
  }
}

void Landings::land_before(const sim::Event& event) {
  land_if([&](const Flight& flight) { return event.covers(flight.end); });
}

void Landings::land_all() {
  land_if([](const Flight&) { return true; });
}

void Landings::land_if(const std::function<bool(const Flight&)>& is_due) {
  if (!is_on_card()) return;
  std::unique_lock lock(mutex_);
  const Flights flights = flights_;
  lock.unlock();
  for (const std::shared_ptr<Flight>& flight : flights) {
    if (!is_due(*flight)) continue;
    job_context().catch_up(flight->end);
    std::call_once(flight->has_landed, [&] {
      flight->staging->land(copy_between(the_card(), at::kCPU));
      for (const auto& work : flight->works) work->complete();
      card_stream().synchronize();  // so that they are there for every stream
    });
    const std::lock_guard relocked(mutex_);
    flights_.remove(flight);
  }
}

void Landings::forget_finished_sends() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (sends_.empty()) return;
    const std::shared_ptr<Flight> oldest = sends_.front();
    lock.unlock();
    if (!job_context().query(oldest->end)) return;
    const std::lock_guard relocked(mutex_);
    sends_.remove(oldest);
  }
}

}  // namespace manyrank::pytorch
