// Devices, streams and events, as autograd, torch.Stream and torch.Event reach them.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device/cuda_graph.h"
#include "device/install.h"
#include "device/op_syncs.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

struct RecordedEvent {
  sim::Event point;
  std::chrono::steady_clock::time_point time;

  static RecordedEvent& at(void* handle) { return *static_cast<RecordedEvent*>(handle); }
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }

  c10::Device getDevice() const override { return {c10::kCUDA, resolve_device(-1)}; }
  void setDevice(c10::Device device) const override {
    set_current_device(resolve_device(device.index()));
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return to_torch(current_stream(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return to_torch({resolve_device(device.index()), 0});
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return to_torch(pooled_stream(device.index(), priority));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return getNewStream(device, high_priority ? 1 - kPriorities : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    set_current_stream(to_sim(stream));
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    device_owner().refuse_if_capturing(to_sim(stream), "the CPU queries a capturing stream");
    return device_owner().query(device_owner().record(to_sim(stream)));
  }
  // Older releases do not declare it.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  bool isStreamCapturing(const c10::Stream& stream) const {
    return CudaGraph::capturing(to_sim(stream)) != nullptr;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    report_sync();
    device_owner().synchronize(to_sim(stream));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    device_owner().synchronize_device(resolve_device(device));
  }

  void recordDataPtrOnStream(const c10::DataPtr& block, const c10::Stream& stream) const override {
    record_stream(block.get(), to_sim(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "Event device index ",
                static_cast<int>(device), " does not match recording stream's device index ",
                static_cast<int>(stream.device_index()), ".");
    if (*event == nullptr) *event = new RecordedEvent;
    RecordedEvent::at(*event) = {device_owner().record(to_sim(stream)),
                                 std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<RecordedEvent*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) device_owner().wait(to_sim(stream), RecordedEvent::at(event).point);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || device_owner().query(RecordedEvent::at(event).point);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) device_owner().synchronize(RecordedEvent::at(event).point);
  }
  // The host's time between the two records: ops run at once, and transfers take no time.
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    const auto elapsed = RecordedEvent::at(end).time - RecordedEvent::at(start).time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace

void install_guard() {
  c10::impl::device_guard_impl_registry[static_cast<std::size_t>(c10::kCUDA)].store(new Guard);
}

}  // namespace manyrank::pytorch
