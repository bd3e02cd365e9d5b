// Sums the ranks' numbers: sum one-thread|threads|processes|mpi [count|skip|ungrouped]
// With a fault, rank 2 passes another count or leaves the call out, or one thread uses no group.

#include <cuda_runtime.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#ifdef WITH_MPI
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#endif

namespace {

struct Rank {
  int index;
  std::string fault;
  ncclComm_t comm = nullptr;
  int* data = nullptr;

  void join(const ncclUniqueId& id, int size) {
    cudaSetDevice(index);
    cudaMalloc(&data, 2 * sizeof(int));
    cudaMemcpy(data, &index, sizeof(int), cudaMemcpyHostToDevice);
    ncclCommInitRank(&comm, size, id, index);
  }
  void sum() const {
    if (index == 2 && fault == "skip") return;
    const int count = index == 2 && fault == "count" ? 2 : 1;
    ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, nullptr);  // call
  }
  void print() const {
    int total = -1;
    cudaSetDevice(index);
    cudaMemcpy(&total, data, sizeof(int), cudaMemcpyDeviceToHost);
    std::printf("rank %d: %d\n", index, total);
    ncclCommDestroy(comm);
  }
};

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) std::exit(1);
  return count;
}

void live_alone(int index, const std::string& fault, const ncclUniqueId& id) {
  Rank rank{index, fault};
  rank.join(id, device_count());
  rank.sum();
  rank.print();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string style = argv[1];
  const std::string fault = argc > 2 ? argv[2] : "";
  ncclUniqueId id;
  ncclGetUniqueId(&id);

  if (style == "one-thread") {
    std::vector<Rank> ranks;
    ranks.reserve(device_count());
    for (int index = 0; index < device_count(); ++index) ranks.push_back({index, fault});
    ncclGroupStart();
    for (Rank& rank : ranks) rank.join(id, device_count());
    ncclGroupEnd();
    if (fault != "ungrouped") ncclGroupStart();
    for (const Rank& rank : ranks) rank.sum();
    if (fault != "ungrouped") ncclGroupEnd();
    for (const Rank& rank : ranks) rank.print();
  } else if (style == "threads") {
    std::vector<std::thread> threads(device_count());
    for (int index = 0; index < device_count(); ++index) {
      threads[index] = std::thread(live_alone, index, fault, id);
    }
    for (std::thread& thread : threads) thread.join();
  } else if (style == "processes") {
    for (int index = 0; index < 4; ++index) {
      if (fork() != 0) continue;
      live_alone(index, fault, id);
      return 0;
    }
    while (wait(nullptr) > 0) {
    }
  }
#ifdef WITH_MPI
  int index = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &index);
  MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
  live_alone(index, fault, id);
  MPI_Finalize();
#endif
}
