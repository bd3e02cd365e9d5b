// What ATen asks about CUDA outside the dispatcher. There is no cuDNN, MAGMA or NVRTC.

#include <ATen/detail/CUDAHooksInterface.h>

#include <new>

#include "device/allocator.h"
#include "device/generator.h"
#include "device/install.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override { device_context(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  std::string showConfig() const override { return "  - manyrank's virtual CUDA devices\n"; }

  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::DeviceIndex current_device() const override { return resolve_device(-1); }
  c10::DeviceIndex getCurrentDevice() const override { return resolve_device(-1); }
  void setCurrentDevice(c10::DeviceIndex device) const override {
    set_current_device(resolve_device(device));
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    const c10::DeviceIndex previous = getCurrentDevice();
    setCurrentDevice(device);
    return previous;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  void deviceSynchronize(c10::DeviceIndex device) const override {
    device_owner().synchronize_device(resolve_device(device));
  }
  c10::Device getDeviceFromPtr(void* pointer) const override {
    const int device = device_owner().with_memory(
        [&](const sim::DeviceMemory& memory) { return memory.device_of(pointer); });
    TORCH_CHECK(device >= 0, "The specified pointer is not in the memory of a CUDA device");
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(device)};
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
};

}  // namespace

// `import torch` has cached the hooks object before any plugin can register one. That object is
// only a vtable pointer, so ours is built in its place.
void install_hooks() {
  static_assert(sizeof(Hooks) == sizeof(void*));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace manyrank::pytorch
