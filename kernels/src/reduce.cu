#include "kernel_body.h"

namespace manyrank::kernels {
namespace {

template <typename A>
__global__ void __launch_bounds__(kThreadsPerGroup)
    reduce_kernel(const __grid_constant__ Launch launch) {
  PackFold<A>::run(launch, std::uint64_t{blockIdx.x} * kThreadsPerGroup + threadIdx.x, blockIdx.y);
}

struct Launcher {
  const Launch& launch;
  cudaStream_t stream;

  template <typename A>
  cudaError_t operator()(A /*arithmetic*/) const {
    void* argument = const_cast<Launch*>(&launch);
    const dim3 grid(PackFold<A>::groups(launch), launch.blocks);
    return cudaLaunchKernel(reduce_kernel<A>, grid, kThreadsPerGroup, &argument, 0, stream);
  }
};

}  // namespace

int launch_on_gpu(const Launch& launch, void* stream) {
  return with_arithmetic(launch.type, Launcher{launch, static_cast<cudaStream_t>(stream)});
}

}  // namespace manyrank::kernels
