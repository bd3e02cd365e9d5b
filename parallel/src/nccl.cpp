#include <c10/cuda/CUDAFunctions.h>

#ifdef MANYRANK_CLASSIC_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using RealNccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using RealNccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "real_nccl.h"
#include "require.h"

namespace manyrank::parallel {

c10::Device select_gpu(int index) {
  const int count = c10::cuda::device_count();
  require(index < count, "NCCL needs a GPU for local rank ", index, ", but this node has ", count);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

BackendPtr make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                     c10::Device gpu) {
  BackendPtr backend = c10::make_intrusive<RealNccl>(store, rank, size);
  backend->setBoundDeviceId(gpu);
  return backend;
}

}  // namespace manyrank::parallel
