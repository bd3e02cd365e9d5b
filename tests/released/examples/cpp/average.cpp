// Plain NCCL: one thread averages a vector over all devices. Whether they are simulated or real
// depends only on the libraries that it is linked to.

#include <cuda_runtime.h>
#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(result));
  std::exit(1);
}

void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  std::fprintf(stderr, "NCCL: %s\n", ncclGetErrorString(result));
  std::exit(1);
}

}  // namespace

int main() {
  constexpr std::size_t kCount = 1024;
  constexpr std::size_t kBytes = kCount * sizeof(float);
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  std::vector<ncclComm_t> comms(devices);
  check(ncclCommInitAll(comms.data(), devices, nullptr));

  std::vector<float*> data(devices);
  std::vector<cudaStream_t> streams(devices);
  for (int device = 0; device < devices; ++device) {
    const std::vector<float> values(kCount, static_cast<float>(device));
    check(cudaSetDevice(device));
    check(cudaStreamCreate(&streams[device]));
    check(cudaMalloc(&data[device], kBytes));
    check(cudaMemcpy(data[device], values.data(), kBytes, cudaMemcpyHostToDevice));
  }

  check(ncclGroupStart());
  for (int device = 0; device < devices; ++device) {
    check(ncclAllReduce(data[device], data[device], kCount, ncclFloat, ncclAvg, comms[device],
                        streams[device]));
  }
  check(ncclGroupEnd());

  for (int device = 0; device < devices; ++device) {
    float average = 0;
    check(cudaSetDevice(device));
    check(cudaStreamSynchronize(streams[device]));
    check(cudaMemcpy(&average, data[device] + kCount - 1, sizeof(float), cudaMemcpyDeviceToHost));
    std::printf("device %d: %g\n", device, average);
    check(cudaFree(data[device]));
  }
  for (ncclComm_t comm : comms) check(ncclCommDestroy(comm));
}
