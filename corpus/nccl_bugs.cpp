// The corpus in C++. Each body is the bug, or with `fixed` its twin. "// <-" marks the lines that
// the finding must name.

#include <manyrank/gtest.h>

#include <array>
#include <bit>
#include <fstream>
#include <set>

namespace {

using manyrank::FindingKind;
using manyrank::Rank;

std::set<int> marked_lines_from(int first) {
  std::set<int> marked;
  std::ifstream source(CORPUS_SOURCE);
  std::string text;
  for (int line = 1; std::getline(source, text) && (line <= first || text != "}"); ++line) {
    if (line > first && text.ends_with("// <-")) marked.insert(line);
  }
  return marked;
}

void expect_bug_and_twin(void (*body)(Rank&, bool), FindingKind kind, int ranks,
                         const std::vector<int>& blamed, int first_line) {
  const auto run = [&](bool fixed) {
    manyrank::Report report =
        manyrank::run_in_test({.ranks = ranks}, [&](Rank& rank) { body(rank, fixed); });
    report.findings.insert(report.findings.end(), report.warnings.begin(), report.warnings.end());
    return report;
  };
  for (int repeat = 0; repeat < 20; ++repeat) {
    const manyrank::Report bug = run(false);
    ASSERT_EQ(bug.findings.size(), 1) << bug.to_text();
    ASSERT_EQ(bug.findings[0].kind, kind) << bug.to_text();
    ASSERT_EQ(bug.findings[0].ranks, blamed) << bug.to_text();
    std::set<int> lines;
    for (const auto& [rank, site] : bug.findings[0].sites) lines.insert(site.line);
    ASSERT_EQ(lines, marked_lines_from(first_line)) << bug.to_text();
  }
  const manyrank::Report twin = run(true);
  EXPECT_TRUE(twin.findings.empty()) << twin.to_text();
}

// The last arguments are the ranks that the finding names.
#define CASE(name, kind, ranks, ...)                                                 \
  void name(Rank&, bool);                                                            \
  TEST(Corpus, name) {                                                               \
    expect_bug_and_twin(&(name), FindingKind::kind, ranks, {__VA_ARGS__}, __LINE__); \
  }                                                                                  \
  void name(Rank& rank, bool fixed)

float* ones(Rank& rank, std::size_t count) { return rank.upload(std::vector<float>(count, 1)); }

cudaStream_t side_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

void order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  cudaEventCreate(&event);
  cudaEventRecord(event, first);
  cudaStreamWaitEvent(second, event, 0);
  cudaEventDestroy(event);
}

CASE(CountIsInBytes, invalid_buffer, 2, 0, 1) {
  float* const x = ones(rank, 256);
  const std::size_t count = fixed ? 256 : 256 * sizeof(float);
  ncclAllReduce(x, x, count, ncclFloat, ncclSum, rank.comm(), rank.stream());  // <-
}

CASE(OnlyTheRootCallsBroadcast, deadlock, 3, 0, 1, 2) {
  float* const x = ones(rank, 4);
  if (fixed || rank.index() == 0) ncclBcast(x, 4, ncclFloat, 0, rank.comm(), rank.stream());  // <-
}

CASE(RingIsNotGrouped, deadlock, 4, 0, 1, 2, 3) {
  float* const x = ones(rank, 8);
  if (fixed) ncclGroupStart();
  ncclSend(x, 4, ncclFloat, (rank.index() + 1) % 4, rank.comm(), rank.stream());  // <-
  ncclRecv(x + 4, 4, ncclFloat, (rank.index() + 3) % 4, rank.comm(), rank.stream());
  if (fixed) ncclGroupEnd();
}

CASE(OneRankAverages, collective_mismatch, 3, 0, 1, 2) {
  float* const x = ones(rank, 4);
  const ncclRedOp_t op = fixed || rank.index() < 2 ? ncclSum : ncclAvg;
  ncclAllReduce(x, x, 4, ncclFloat, op, rank.comm(), rank.stream());  // <-
}

CASE(ResultIsCopiedOnTheDefaultStream, stream_race, 2, 0, 1) {
  float* const x = ones(rank, 1);
  float sum = 0;
  ncclAllReduce(x, x, 1, ncclFloat, ncclSum, rank.comm(), rank.stream());  // <-
  if (fixed) cudaStreamSynchronize(rank.stream());
  cudaMemcpy(&sum, x, sizeof(sum), cudaMemcpyDeviceToHost);  // <-
}

CASE(BufferIsClearedOnAnotherStream, stream_race, 2, 0, 1) {
  float* const x = ones(rank, 4);
  cudaStream_t side = side_stream();
  cudaMemsetAsync(x, 0, 16, side);  // <-
  if (fixed) order(side, rank.stream());
  ncclAllReduce(x, x, 4, ncclFloat, ncclSum, rank.comm(), rank.stream());  // <-
}

CASE(TwoReceivesShareABuffer, stream_race, 3, 0) {
  float* const x = ones(rank, 8);
  ncclGroupStart();
  if (rank.index() == 0) {
    ncclRecv(x, 4, ncclFloat, 1, rank.comm(), rank.stream());                    // <-
    ncclRecv(x + (fixed ? 4 : 1), 4, ncclFloat, 2, rank.comm(), rank.stream());  // <-
  } else {
    ncclSend(x, 4, ncclFloat, 0, rank.comm(), rank.stream());
  }
  ncclGroupEnd();
}

CASE(ScratchIsFreedOnTheWrongStream, use_after_free, 2, 0, 1) {
  cudaStream_t side = side_stream();
  void* x = nullptr;
  cudaMallocAsync(&x, 16, side);
  cudaMemsetAsync(x, 0, 16, side);
  order(side, rank.stream());
  ncclAllReduce(x, x, 4, ncclFloat, ncclSum, rank.comm(), rank.stream());  // <-
  cudaFreeAsync(x, fixed ? rank.stream() : side);                          // <-
  cudaMallocAsync(&x, 16, side);                                           // <-
}

CASE(FirstSendHoldsTheCpu, deadlock, 2, 0, 1) {
  float* const x = ones(rank, 2);
  const int peer = 1 - rank.index();
  std::array<ncclComm_t, 2> by_sender{rank.comm()};
  ncclCommSplit(rank.comm(), 0, 0, &by_sender[1], nullptr);
  if (fixed) ncclGroupStart();
  ncclSend(x, 1, ncclFloat, peer, by_sender.at(rank.index()), side_stream());  // <-
  ncclRecv(x + 1, 1, ncclFloat, peer, by_sender.at(peer), rank.stream());
  if (fixed) ncclGroupEnd();
}

CASE(OneThreadDrivesTwoDevicesWithNoGroup, deadlock, 2, 0) {
  if (rank.index() != 0) return;
  std::array<ncclComm_t, 2> comms{};
  ncclCommInitAll(comms.data(), 2, nullptr);
  if (fixed) ncclGroupStart();
  for (const int device : {0, 1}) {
    void* x = nullptr;
    cudaSetDevice(device);
    cudaMalloc(&x, 4);
    ncclBcast(x, 1, ncclFloat, 0, comms.at(device), nullptr);  // <-
  }
  if (fixed) ncclGroupEnd();
}

CASE(TwoCommunicatorsInOppositeOrders, order_hazard, 2, 0, 1) {
  float* const x = ones(rank, 2);
  std::array<ncclComm_t, 2> comms{rank.comm()};
  ncclCommSplit(rank.comm(), 0, 0, &comms[1], nullptr);
  for (ncclComm_t comm : comms) ncclBcast(x, 2, ncclFloat, 0, comm, rank.stream());
  cudaDeviceSynchronize();
  if (!fixed && rank.index() == 1) std::swap(comms[0], comms[1]);
  ncclAllReduce(x, x, 1, ncclFloat, ncclSum, comms[0], rank.stream());          // <-
  ncclAllReduce(x + 1, x + 1, 1, ncclFloat, ncclSum, comms[1], side_stream());  // <-
}

CASE(SumOfLargeFloats, overflow, 4, 0, 1, 2, 3) {
  auto* const x = rank.upload<float>({1e38F});
  ncclAllReduce(x, x, 1, ncclFloat, fixed ? ncclAvg : ncclSum, rank.comm(), rank.stream());  // <-
}

CASE(ScratchIsAllocatedOnDevice0, foreign_device, 3, 1, 2) {
  void* x = nullptr;
  cudaSetDevice(fixed ? rank.device() : 0);
  cudaMalloc(&x, 16);  // <-
}

// Whether a rounding is a bug depends on the job's size, so there is no finding for it. A test
// compares with the exact order instead.
TEST(Corpus, Bfloat16SumsGetWorseFrom96To384Ranks) {
  const auto sum_of_ones = [](int ranks, manyrank::Order order) {
    float sum = 0;
    manyrank::run({.ranks = ranks, .host = manyrank::Host::fibers, .profile = {.order = order}},
                  [&](Rank& rank) {
                    auto* const x = rank.upload<std::uint16_t>({0x3F80});
                    ncclAllReduce(x, x, 1, ncclBfloat16, ncclSum, rank.comm(), rank.stream());
                    sum = std::bit_cast<float>(std::uint32_t{rank.download(x, 1)[0]} << 16U);
                  });
    return sum;
  };
  EXPECT_EQ(sum_of_ones(96, manyrank::Order::nccl), 96);
  EXPECT_EQ(sum_of_ones(384, manyrank::Order::nccl), 256);  // 256 + 1 rounds to 256
  EXPECT_EQ(sum_of_ones(384, manyrank::Order::exact), 384);
}

}  // namespace
