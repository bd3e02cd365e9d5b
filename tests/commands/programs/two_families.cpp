// Two processes sum their numbers twice, each time on a communicator of its own. The first time
// they pass different counts. The second time they have each other's ranks.

#include <cuda_runtime.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>

namespace {

void sum(const char* name, const ncclUniqueId& id, int rank, int count) {
  ncclComm_t comm = nullptr;
  int* data = nullptr;
  int total = 10 + rank;
  cudaMalloc(&data, 2 * sizeof(int));
  cudaMemcpy(data, &total, sizeof(int), cudaMemcpyHostToDevice);
  bool has_failed = ncclCommInitRank(&comm, 2, id, rank) != ncclSuccess;
  has_failed |= ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, nullptr) != ncclSuccess;
  has_failed |= cudaMemcpy(&total, data, sizeof(int), cudaMemcpyDeviceToHost) != cudaSuccess;
  const ncclResult_t ended = rank == 0 ? ncclCommDestroy(comm) : ncclCommAbort(comm);
  std::printf("%s, rank %d: %d, ended with %d\n", name, rank, has_failed ? -1 : total, ended);
}

}  // namespace

int main() {
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
  const int index = fork() == 0 ? 1 : 0;
  cudaSetDevice(index);
  sum("first", ids[0], index, 1 + index);
  sum("second", ids[1], 1 - index, 1);
  if (index == 0) wait(nullptr);
}
