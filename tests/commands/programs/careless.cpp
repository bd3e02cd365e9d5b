// A program that ignores return codes. Its argument chooses the mistake: `root` or `open`.

#include <cuda_runtime.h>
#include <nccl.h>

#include <array>
#include <string_view>

int main(int /*count*/, char** words) {
  const std::string_view fault = words[1];
  std::array<ncclComm_t, 2> comms{};
  std::array<float*, 2> data{};
  ncclCommInitAll(comms.data(), 2, nullptr);
  for (const int rank : {0, 1}) {
    cudaSetDevice(rank);
    cudaMalloc(&data[rank], sizeof(float));
    cudaMemset(data[rank], 0, sizeof(float));
  }
  for (const bool is_faulty : {false, true}) {
    const int root = is_faulty && fault == "root" ? 2 : 0;
    ncclGroupStart();  // never ended
    for (const int rank : {0, 1}) {
      ncclBcast(data[rank], 1, ncclFloat, root, comms[rank], nullptr);  // rejected
    }
    if (!is_faulty || fault != "open") ncclGroupEnd();
  }
}
