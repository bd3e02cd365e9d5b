// NCCL's C interface: its checks, and the life of a communicator.

#include "manyrank/gtest.h"

namespace manyrank {
namespace {

int sum_of_ranks(Rank& rank, ncclComm_t comm) {
  int* const data = rank.upload<int>({rank.index()});
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, rank.stream()), ncclSuccess);
  return rank.download(data, 1)[0];
}

ncclUniqueId shared_id(Rank& rank) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  ncclUniqueId* const on_device = rank.upload(std::vector{id});
  ncclBcast(on_device, sizeof(id), ncclChar, 0, rank.comm(), rank.stream());
  return rank.download(on_device, 1)[0];
}

MANYRANK_TEST(Nccl, BadArgumentsGetTheirCodeAndAMessage, 2) {
  auto* const data = rank.upload<float>({1});
  ncclComm_t comm = rank.comm();
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, nullptr, nullptr),
            ncclInvalidArgument);
  EXPECT_STREQ(ncclGetLastError(nullptr), "the communicator is null");
  EXPECT_EQ(ncclAllReduce(nullptr, data, 1, ncclFloat, ncclSum, comm, nullptr),
            ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, nullptr),
            ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclFloat, ncclMaxRedOp, comm, nullptr),
            ncclInvalidArgument);
  EXPECT_EQ(ncclSend(data, 1, ncclFloat, 2, comm, nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, 1, ncclFloat, -1, comm, nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclSend(data, 1, ncclFloat, rank.index(), comm, nullptr), ncclInvalidUsage);
  EXPECT_EQ(ncclCommCount(comm, nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclGetUniqueId(nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  EXPECT_EQ(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(nullptr, nullptr, 0, ncclFloat, ncclSum, comm, nullptr), ncclSuccess);

  ncclComm_t made = nullptr;
  const std::array twice{0, 0};
  std::array<ncclComm_t, 2> pair{};
  EXPECT_EQ(ncclCommInitRank(&made, 2, {}, 0), ncclInvalidArgument);
  EXPECT_EQ(ncclCommInitRank(&made, 2, shared_id(rank), 2), ncclInvalidArgument);
  EXPECT_EQ(ncclCommInitAll(pair.data(), 2, twice.data()), ncclInvalidUsage);
  EXPECT_EQ(sum_of_ranks(rank, comm), 1);
}

MANYRANK_TEST(Nccl, TheEndOfACommunicator, 2) {
  ncclComm_t comm = rank.comm();
  int count = 0;
  EXPECT_EQ(ncclCommFinalize(comm), ncclSuccess);
  EXPECT_EQ(ncclCommFinalize(comm), ncclInvalidArgument);
  EXPECT_EQ(ncclCommRevoke(comm, 0), ncclInvalidArgument);
  EXPECT_EQ(ncclCommDestroy(comm), ncclSuccess);
  EXPECT_EQ(ncclCommCount(comm, &count), ncclInvalidArgument);
  EXPECT_EQ(ncclCommDestroy(comm), ncclInvalidArgument);
  EXPECT_EQ(ncclCommDestroy(nullptr), ncclSuccess);
  EXPECT_EQ(ncclCommAbort(nullptr), ncclSuccess);
}

MANYRANK_TEST(Nccl, AFailedCallSpoilsItsWholeGroup, 2) {
  int* const data = rank.upload<int>({5});
  ncclGroupStart();
  ncclGroupStart();
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream()),
            ncclSuccess);
  EXPECT_EQ(ncclSend(data, 1, ncclInt, 9, rank.comm(), rank.stream()), ncclInvalidArgument);
  EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
  EXPECT_EQ(rank.download(data, 1)[0], 5);
  EXPECT_EQ(sum_of_ranks(rank, rank.comm()), 1);
}

MANYRANK_TEST(Nccl, AFailedQuestionSpoilsNoGroup, 2) {
  int* const data = rank.upload<int>({5});
  ncclGroupStart();
  ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
  EXPECT_EQ(ncclCommCount(rank.comm(), nullptr), ncclInvalidArgument);
  EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
  EXPECT_EQ(rank.download(data, 1)[0], 10);
}

MANYRANK_TEST(Nccl, AColorBelowNoColorIsAColor, 3) {
  ncclComm_t child = nullptr;
  ASSERT_EQ(ncclCommSplit(rank.comm(), rank.index() == 0 ? -2 : -3, 0, &child, nullptr),
            ncclSuccess);
  EXPECT_EQ(sum_of_ranks(rank, child), rank.index() == 0 ? 0 : 3);
}

MANYRANK_TEST(Nccl, ConfigsOfOtherReleasesAreRead, 1) {
  const auto init = [&](ncclConfig_t& config) {
    ncclComm_t comm = nullptr;
    return ncclCommInitRankConfig(&comm, 1, shared_id(rank), 0, &config);
  };
  struct {
    ncclConfig_t known = NCCL_CONFIG_INITIALIZER;
    std::array<int, 4> newer{-5, -5, -5, -5};
  } longer;
  longer.known.size = sizeof(longer);
  EXPECT_EQ(init(longer.known), ncclSuccess);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.minCTAs = 4;
  EXPECT_EQ(init(config), ncclInvalidArgument);
  config.version = NCCL_VERSION(2, 14, 0);
  config.size = 24;
  EXPECT_EQ(init(config), ncclSuccess);
  config.blocking = 2;
  EXPECT_EQ(init(config), ncclInvalidArgument);
  config = {};
  EXPECT_EQ(init(config), ncclInvalidArgument);
}

MANYRANK_TEST(Nccl, ANonBlockingCommunicatorMustBePolled, 3) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ncclResult_t state = ncclCommInitRankConfig(&comm, 3, shared_id(rank), rank.index(), &config);
  int count = 0;
  EXPECT_EQ(state, ncclInProgress);
  EXPECT_EQ(ncclCommCount(comm, &count), ncclInvalidArgument);
  while (state == ncclInProgress) ASSERT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
  int* const data = rank.upload<int>({rank.index()});
  state = ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, rank.stream());
  EXPECT_EQ(state, ncclInProgress);
  while (state == ncclInProgress) ASSERT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
  EXPECT_EQ(rank.download(data, 1)[0], 3);
}

MANYRANK_TEST(Nccl, AnInitThatNobodyJoinsCanBeAborted, 1) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, 2, shared_id(rank), 0, &config), ncclInProgress);
  EXPECT_EQ(ncclCommAbort(comm), ncclSuccess);
}

MANYRANK_TEST(Nccl, SurvivorsShrinkPastAStuckCollective, 4) {
  int lost = 1;
  ncclComm_t rest = nullptr;
  EXPECT_EQ(sum_of_ranks(rank, rank.comm()), 6);
  if (rank.index() == lost) {
    EXPECT_EQ(ncclCommShrink(rank.comm(), &lost, 1, &rest, nullptr, 0), ncclInvalidArgument);
    return;
  }
  int* const data = rank.upload<int>({1});
  ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
  ASSERT_EQ(ncclCommShrink(rank.comm(), &lost, 1, &rest, nullptr, NCCL_SHRINK_ABORT), ncclSuccess);
  int position = -1;
  ncclCommUserRank(rest, &position);
  EXPECT_EQ(position, std::max(rank.index() - 1, 0));
  EXPECT_EQ(sum_of_ranks(rank, rest), 5);
}

MANYRANK_TEST(Nccl, ARevokedCommunicatorCanOnlySplit, 3) {
  EXPECT_EQ(sum_of_ranks(rank, rank.comm()), 3);
  int* const data = rank.upload<int>({1});
  if (rank.index() != 0) ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
  EXPECT_EQ(ncclCommRevoke(rank.comm(), 0), ncclSuccess);
  EXPECT_EQ(ncclCommRevoke(rank.comm(), 0), ncclInvalidArgument);
  EXPECT_EQ(ncclBcast(data, 1, ncclInt, 0, rank.comm(), rank.stream()), ncclInvalidUsage);
  ncclComm_t child = nullptr;
  const int color = rank.index() == 0 ? NCCL_SPLIT_NOCOLOR : 4;
  ASSERT_EQ(ncclCommSplit(rank.comm(), color, 0, &child, nullptr), ncclSuccess);
  EXPECT_EQ(child != nullptr ? sum_of_ranks(rank, child) : -1, rank.index() == 0 ? -1 : 3);
}

MANYRANK_TEST(Nccl, PreMulSumTakesAHostOrADeviceScalar, 2) {
  float scale = rank.index() == 0 ? 2 : 10;
  auto* const data = rank.upload<float>({3});
  ncclRedOp_t op{};
  ASSERT_EQ(rank.index() == 0 ? ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat,
                                                         ncclScalarHostImmediate, rank.comm())
                              : ncclRedOpCreatePreMulSum(&op, rank.upload<float>({scale}),
                                                         ncclFloat, ncclScalarDevice, rank.comm()),
            ncclSuccess);
  EXPECT_EQ(ncclAllReduce(data, data, 1, ncclInt, op, rank.comm(), nullptr), ncclInvalidArgument);
  ncclGroupStart();
  ncclAllReduce(data, data, 1, ncclFloat, op, rank.comm(), rank.stream());
  EXPECT_EQ(ncclRedOpDestroy(op, rank.comm()), ncclSuccess);
  EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
  EXPECT_EQ(rank.download(data, 1)[0], 36);
}

MANYRANK_TEST(Nccl, RegistrationIsChecked, 1) {
  void* buffer = nullptr;
  void* handle = nullptr;
  ASSERT_EQ(ncclMemAlloc(&buffer, 64), ncclSuccess);
  EXPECT_EQ(ncclCommRegister(rank.comm(), buffer, 65, &handle), ncclInvalidArgument);
  EXPECT_EQ(ncclCommRegister(rank.comm(), buffer, 64, &handle), ncclSuccess);
  EXPECT_EQ(ncclCommDeregister(rank.comm(), handle), ncclSuccess);
  EXPECT_EQ(ncclCommDeregister(rank.comm(), handle), ncclInvalidUsage);
  EXPECT_EQ(ncclMemFree(buffer), ncclSuccess);
}

extern "C" ncclResult_t ncclDevCommCreate();
extern "C" ncclResult_t pncclGetVersion(int* version);

MANYRANK_TEST(Nccl, TheDeviceApiSaysThatItCannotRun, {.ranks = 1, .profile = {.version = 22902}}) {
  EXPECT_EQ(ncclDevCommCreate(), ncclInvalidUsage);
  EXPECT_NE(std::string(ncclGetLastError(nullptr)).find("device API"), std::string::npos);
  int version = 0;
  EXPECT_EQ(pncclGetVersion(&version), ncclSuccess);
  EXPECT_EQ(version, 22902);
}

TEST(Nccl, AllToAllInPlaceGivesPoisonAndANotice) {
  const Report report = run_in_test({.ranks = 2}, [](Rank& rank) {
    int* const data = rank.upload<int>({1, 2});
    ncclAlltoAll(data, data, 1, ncclInt, rank.comm(), rank.stream());
    EXPECT_EQ(rank.download(data, 2), (std::vector{-1, -1}));
  });
  EXPECT_EQ(report.exit_status(), 0);
  EXPECT_NE(report.to_text().find("ran in place"), std::string::npos);
}

TEST(Nccl, BadBuffersAreFindings) {
  using Make = void* (*)(Rank&);
  const std::vector<std::pair<std::string, Make>> cases{
      {"has room for 3", [](Rank& rank) -> void* { return rank.upload<int>({1, 2, 3}); }},
      {"not live device memory", [](Rank& rank) -> void* { return &rank; }},
      {"is on device 0, not 1", [](Rank& /*rank*/) {
         void* other = nullptr;
         cudaSetDevice(0);
         cudaMalloc(&other, 16);
         return other;
       }}};
  for (const auto& one : cases) {
    const int line = __LINE__ + 4;
    const Report report = run({.ranks = 2}, [&](Rank& rank) {
      if (rank.index() == 0) return;
      void* const out = one.second(rank);
      ncclAllGather(rank.upload<int>({1, 2}), out, 2, ncclInt, rank.comm(), rank.stream());
      rank.synchronize();
    });
    const Finding& finding = report.findings.at(0);
    EXPECT_EQ(std::tuple(finding.kind, finding.ranks, finding.sites.at(0).site.line),
              std::tuple(FindingKind::invalid_buffer, std::vector{1}, line));
    EXPECT_NE(finding.message.find(one.first), std::string::npos) << finding.message;
  }
}

}  // namespace
}  // namespace manyrank
