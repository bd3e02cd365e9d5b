#pragma once

#include <c10/core/Storage.h>

#include <memory>

#include "manyrank/sim/ids.h"

namespace manyrank::pytorch {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* pointer);
// It expires when the pinned block that holds the pointer is freed, or at once if there is none.
std::weak_ptr<const void> pinned_block(const void* pointer);

// While one of these lives, what this thread allocates on the CPU lies in device memory but counts
// for no device. A CPU kernel's results can then be adopted without a copy.
class DivertCpuAllocations {
 public:
  explicit DivertCpuAllocations(c10::DeviceIndex device);
  DivertCpuAllocations(const DivertCpuAllocations&) = delete;
  DivertCpuAllocations& operator=(const DivertCpuAllocations&) = delete;
  ~DivertCpuAllocations();

 private:
  c10::DeviceIndex previous_;
};

// While one of these lives too, an allocation of more than so many bytes throws.
class LimitCpuAllocations {
 public:
  explicit LimitCpuAllocations(std::size_t bytes);
  LimitCpuAllocations(const LimitCpuAllocations&) = delete;
  LimitCpuAllocations& operator=(const LimitCpuAllocations&) = delete;
  ~LimitCpuAllocations();

  [[nodiscard]] bool was_exceeded() const { return was_exceeded_; }
  void check(std::size_t size);

 private:
  std::size_t bytes_;
  bool was_exceeded_ = false;
  LimitCpuAllocations* outer_;
};

bool is_in_device_kernel();

// The bytes of a CPU storage, as memory of the device.
c10::DataPtr adopt(const c10::Storage& host, c10::DeviceIndex device, sim::SiteId site);

// Holds the thread only if bytes that it must keep belong to an unfinished transfer.
void resize_storage(const c10::Storage& storage, std::size_t size);

}  // namespace manyrank::pytorch
