#include <array>

#include "manyrank/gtest.h"

namespace manyrank {
namespace {

MANYRANK_TEST(Cuda, DevicesAndTheLastError, {.ranks = 2, .device_memory = 1 << 20}) {
  int count = 0;
  cudaDeviceProp properties{};
  ASSERT_EQ(cudaGetDeviceCount(&count), cudaSuccess);
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 1), cudaSuccess);
  EXPECT_EQ(std::tuple(count, properties.major, properties.totalGlobalMem),
            std::tuple(2, 9, 1U << 20U));
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  EXPECT_EQ(cudaPeekAtLastError(), cudaErrorInvalidDevice);
  EXPECT_STREQ(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

MANYRANK_TEST(Cuda, MemoryHasACapAndBounds, {.ranks = 1, .device_memory = 1 << 20}) {
  char* block = nullptr;
  std::size_t free = 0;
  std::vector<char> host(1025);
  EXPECT_EQ(cudaMalloc(&block, 2 << 20), cudaErrorMemoryAllocation);
  ASSERT_EQ(cudaMalloc(&block, 1024), cudaSuccess);
  ASSERT_EQ(cudaMemGetInfo(&free, nullptr), cudaSuccess);
  EXPECT_EQ(free, (1 << 20) - 1024);

  EXPECT_EQ(cudaMemset(block + 1, 7, 1023), cudaSuccess);
  EXPECT_EQ(cudaMemcpy(host.data(), block, 1024, cudaMemcpyDefault), cudaSuccess);
  EXPECT_EQ(std::pair(host[0], host[1023]), std::pair('\xFF', '\7'));
  EXPECT_EQ(cudaMemcpy(host.data(), block, 1025, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(host.data(), block, 1, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(nullptr, block, 1, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);

  cudaPointerAttributes attributes{};
  ASSERT_EQ(cudaPointerGetAttributes(&attributes, block + 5), cudaSuccess);
  EXPECT_EQ(attributes.type, cudaMemoryTypeDevice);
  EXPECT_EQ(cudaFree(block + 1), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFreeHost(block), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFree(block), cudaSuccess);
  EXPECT_EQ(cudaFree(block), cudaErrorInvalidValue);
}

MANYRANK_TEST(Cuda, DestroyedHandlesAndNullOutputsAreErrors, 1) {
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  ASSERT_EQ(cudaEventCreate(&event), cudaSuccess);
  ASSERT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  EXPECT_EQ(cudaEventRecord(event, stream), cudaErrorInvalidResourceHandle);
  ASSERT_EQ(cudaEventDestroy(event), cudaSuccess);
  EXPECT_EQ(cudaEventQuery(event), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaStreamCreate(nullptr), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMalloc(static_cast<void**>(nullptr), 1), cudaErrorInvalidValue);
}

MANYRANK_TEST(Cuda, CopiesEventsAndHostFunctionsFollowATransfer, 3) {
  int* pinned = nullptr;
  cudaStream_t side = nullptr;
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, 2 * sizeof(int)), cudaSuccess);
  cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  cudaEventCreate(&start);
  cudaEventCreate(&end);

  cudaEventRecord(start, rank.stream());
  ncclAllReduce(rank.upload<int>({2}), pinned, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
  cudaEventRecord(end, rank.stream());
  EXPECT_EQ(cudaEventQuery(end), cudaErrorNotReady);
  cudaStreamWaitEvent(side, end);
  const auto twice = [](void* data) { static_cast<int*>(data)[1] = 2 * *static_cast<int*>(data); };
  EXPECT_EQ(cudaLaunchHostFunc(side, twice, pinned), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(side), cudaSuccess);
  EXPECT_EQ(pinned[1], 12);
  float milliseconds = -1;
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaSuccess);
  EXPECT_GT(milliseconds, 0);
}

// Each rank sends on a stream of its own, then receives on the default one, on two communicators.
void cross(Rank& rank, unsigned int flags) {
  ncclComm_t second = nullptr;
  cudaStream_t stream = nullptr;
  ncclCommSplit(rank.comm(), 0, 0, &second, nullptr);
  cudaStreamCreateWithFlags(&stream, flags);
  const std::array comms{rank.comm(), second};
  const int peer = 1 - rank.index();
  for (ncclComm_t comm : comms) {  // connects
    ncclAlltoAll(rank.upload<int>({0, 0}), rank.upload<int>({0, 0}), 1, ncclInt, comm, nullptr);
  }
  int* const data = rank.upload<int>({rank.index(), -1});
  ncclSend(data, 1, ncclInt, peer, comms.at(rank.index()), stream);
  ncclRecv(data + 1, 1, ncclInt, peer, comms.at(peer), nullptr);
  cudaDeviceSynchronize();
  EXPECT_EQ(rank.download(data, 2)[1], peer);
}

MANYRANK_TEST(Cuda, ANonBlockingStreamRunsBesideTheDefaultOne, 2) {
  cross(rank, cudaStreamNonBlocking);
}
MANYRANK_TEST_FINDS(Cuda, ABlockingStreamTakesTurnsWithIt, deadlock, 2) {
  cross(rank, cudaStreamDefault);
}

// Device 1 fills a block, device 0 copies it, and then a new stream of device 1 overwrites it.
void copy_from_peer(const std::function<void(void* to, const void* from)>& copy) {
  std::array<void*, 2> blocks{};
  for (const int device : {0, 1}) {
    cudaSetDevice(device);
    cudaMalloc(&blocks.at(device), 1);
  }
  cudaMemset(blocks[1], 7, 1);
  cudaSetDevice(0);
  copy(blocks[0], blocks[1]);
  cudaSetDevice(1);
  cudaStream_t later = nullptr;
  cudaStreamCreateWithFlags(&later, cudaStreamNonBlocking);
  cudaMemsetAsync(blocks[1], 0, 1, later);
  char copied = 0;
  cudaMemcpy(&copied, blocks[0], 1, cudaMemcpyDeviceToHost);
  EXPECT_EQ(copied, 7);
}

MANYRANK_TEST(Cuda, ASynchronousCopyBetweenDevicesOrdersBoth, 2) {
  copy_from_peer([](void* to, const void* from) { cudaMemcpyPeer(to, 0, from, 1, 1); });
  copy_from_peer([](void* to, const void* from) { cudaMemcpy(to, from, 1, cudaMemcpyDefault); });
}
MANYRANK_TEST(Cuda, APeerCopyWithinAnotherDeviceIsOrderedToo, 2) {
  char* block = nullptr;
  cudaSetDevice(1);
  cudaMalloc(&block, 2);
  cudaMemset(block, 7, 1);
  cudaSetDevice(0);
  EXPECT_EQ(cudaMemcpyPeer(block + 1, 1, block, 1, 1), cudaSuccess);
}
MANYRANK_TEST_FINDS(Cuda, AnAsynchronousPeerCopyIsNot, stream_race, 2) {
  copy_from_peer(
      [](void* to, const void* from) { cudaMemcpyPeerAsync(to, 0, from, 1, 1, nullptr); });
}

MANYRANK_TEST_FINDS(Cuda, AnExceptionOfAHostFunctionIsTheRanks, rank_failed, 1) {
  cudaLaunchHostFunc(nullptr, [](void* /*data*/) { throw std::runtime_error("mine"); }, nullptr);
}

extern "C" cudaError_t cudaLaunchKernel();
extern "C" cudaError_t cudaGraphCreate();

MANYRANK_TEST_FINDS(Cuda, AKernelLaunchIsAFindingEvenIfNobodyChecks, rank_failed, 1) {
  EXPECT_EQ(cudaGraphCreate(), cudaErrorNotSupported);
  cudaLaunchKernel();
}

}  // namespace
}  // namespace manyrank
