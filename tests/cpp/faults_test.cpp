// Faults on demand, serial orders, and rules for findings, on every kind of host.

#include <manyrank/gtest.h>

#include <unistd.h>

#include <array>
#include <atomic>
#include <set>
#include <thread>

namespace manyrank {
namespace {

constexpr std::array kEveryHost{Host::threads, Host::fibers, Host::processes};

// As a program that survives failures waits: never in the stream itself.
ncclResult_t poll_until_done(ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t state = ncclSuccess;
  while (state == ncclSuccess && cudaStreamQuery(stream) == cudaErrorNotReady) {
    ncclCommGetAsyncError(comm, &state);
  }
  return state;
}

// Zero if the communicator fails.
int count_members(Rank& rank, ncclComm_t comm) {
  int* const one = rank.upload<int>({1});
  if (ncclAllReduce(one, one, 1, ncclInt, ncclSum, comm, rank.stream()) != ncclSuccess) return 0;
  return poll_until_done(comm, rank.stream()) == ncclSuccess ? rank.download(one, 1)[0] : 0;
}

TEST(Faults, SurvivorsShrinkAndGoOn) {
  for (const Host host : kEveryHost) {
    const Options options{.ranks = 4, .host = host, .controls = {.faults = "kill:rank=2:at=2"}};
    const Report report = run_in_test(options, [](Rank& rank) {
      EXPECT_EQ(count_members(rank, rank.comm()), 4);
      EXPECT_EQ(count_members(rank, rank.comm()), 0);
      if (rank.is_aborted()) return;
      int dead = 2;
      ncclComm_t rest = nullptr;
      ASSERT_EQ(ncclCommShrink(rank.comm(), &dead, 1, &rest, nullptr, NCCL_SHRINK_ABORT),
                ncclSuccess);
      EXPECT_EQ(count_members(rank, rest), 3);
    });
    EXPECT_TRUE(report.findings.empty()) << report.to_text();
    EXPECT_EQ(report.checked_calls, 4 + 3);
    EXPECT_TRUE(report.notices.contains("rank 2 was killed on demand at its NCCL call 2"));
  }
}

TEST(Faults, ASurvivorThatJustWaitsIsReportedAfterTheDeadRank) {
  const int line = __LINE__ + 4;
  const Report report = run({.ranks = 3}, [](Rank& rank) {
    int* const x = rank.upload<int>({1});
    if (rank.index() == 1) rank.inject(Fault::Kind::kill);
    ncclAllReduce(x, x, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
    rank.synchronize();
  });
  ASSERT_EQ(report.findings.size(), 2) << report.to_text();
  EXPECT_EQ(report.findings[0].kind, FindingKind::rank_failed);
  EXPECT_EQ(report.findings[0].ranks, std::vector{1});
  EXPECT_EQ(report.findings[0].sites.at(0).site.line, line);
  EXPECT_EQ(report.findings[1].kind, FindingKind::deadlock);
}

MANYRANK_TEST(Faults, EveryMemberSeesACommunicatorError,
              {.ranks = 3, .controls = {.faults = "comm-error:rank=0:at=1"}}) {
  EXPECT_EQ(count_members(rank, rank.comm()), 0);
  EXPECT_EQ(ncclCommAbort(rank.comm()), ncclSuccess);
  rank.synchronize();
}

MANYRANK_TEST(Faults, OnlyTheChosenAllocationFails,
              {.ranks = 2, .controls = {.faults = "oom:rank=1:at=2"}}) {
  for (int attempt = 1; attempt <= 3; ++attempt) {
    void* block = nullptr;
    EXPECT_EQ(cudaMalloc(&block, 4) == cudaErrorMemoryAllocation,
              rank.index() == 1 && attempt == 2);
  }
}

MANYRANK_TEST_FINDS(Faults, OneThatNeverStrikesIsNoPass, rank_failed,
                    {.ranks = 2, .controls = {.faults = "kill:rank=1:at=9"}}) {
  count_members(rank, rank.comm());
}

TEST(Serial, OneRankRunsAtATimeInTheOrderOfTheSeed) {
  const auto order_for = [](std::uint64_t seed, Host host) {
    std::vector<int> order;
    std::atomic<int> running = 0;
    const Report report = run(
        {.ranks = 4, .host = host, .controls = {.serial = true, .seed = seed}}, [&](Rank& rank) {
          for (int round = 0; round < 3; ++round) {
            EXPECT_EQ(++running, 1);
            order.push_back(rank.index());
            std::this_thread::yield();
            --running;
            EXPECT_EQ(count_members(rank, rank.comm()), 4);
          }
        });
    EXPECT_TRUE(report.findings.empty()) << report.to_text();
    return order;
  };
  std::set<std::vector<int>> orders;
  for (int seed = 0; seed < 8; ++seed) {
    EXPECT_EQ(*orders.insert(order_for(seed, Host::threads)).first, order_for(seed, Host::fibers));
  }
  EXPECT_GE(orders.size(), 6);
}

TEST(Serial, ExploringFindsAMissingBarrierAndNamesItsSeed) {
  const auto attempt = [](const Options& options, bool has_barrier) {
    std::uint64_t writes = 0;
    std::uint64_t reads = 0;
    return run(options, [&](Rank& rank) {
      if (rank.index() == 0) ++writes;
      if (has_barrier) count_members(rank, rank.comm());
      if (rank.index() == 1 && ++reads > writes) throw std::runtime_error("read too early");
    });
  };
  EXPECT_TRUE(attempt({.explore = 20}, true).findings.empty());
  const Report found = attempt({.explore = 20}, false);
  ASSERT_EQ(found.findings.size(), 1);
  const std::string replay = *found.notices.begin();
  const std::uint64_t seed = std::stoull(replay.substr(replay.rfind('=') + 1));
  for (int repeat = 0; repeat < 10; ++repeat) {
    EXPECT_EQ(attempt({.controls = {.serial = true, .seed = seed}}, false).findings.size(), 1);
  }
}

TEST(Serial, ExploringKeepsTheWarningsOfEverySeed) {
  int runs = 0;
  const Report report = run({.ranks = 1, .explore = 4}, [&](Rank& /*rank*/) {
    if (++runs == 2) cudaSetDevice(7);
  });
  ASSERT_EQ(report.warnings.size(), 1);
  EXPECT_TRUE(report.warnings[0].message.ends_with("line.\n  It was seen with seed 1."));
}

TEST(Stalls, ShowTheStackOfARankThatIsElsewhere) {
  for (const Host host : {Host::threads, Host::processes}) {
    const int line = __LINE__ + 2;
    const Report report = run({.host = host, .timeout_seconds = 0.5}, [](Rank& rank) {
      if (rank.index() == 1) sleep(30);  // until the signal that asks for its stack
      count_members(rank, rank.comm());
    });
    ASSERT_EQ(report.findings.size(), 1);
    EXPECT_EQ(report.findings[0].kind, FindingKind::stall);
    const std::string& stacks = report.findings[0].traceback;
    const std::size_t own = stacks.find("The stack of rank 1");
    EXPECT_NE(stacks.find("faults_test.cpp:" + std::to_string(line), own), std::string::npos)
        << stacks;
  }
}

constexpr int kRaceLine = __LINE__ + 4;
void race_and_overflow(Rank& rank) {
  auto* const x = rank.upload<float>({3e38F});
  ncclAllReduce(x, x, 1, ncclFloat, ncclSum, rank.comm(), rank.stream());
  cudaMemsetAsync(x, 0, 4, nullptr);
}

TEST(Rules, TheMostSpecificOneDecides) {
  using Kinds = std::vector<FindingKind>;
  using enum FindingKind;
  const auto outcome = [](const Controls& controls) {
    const Report report = run({.controls = controls}, race_and_overflow);
    std::pair<Kinds, Kinds> kinds;
    for (const Finding& finding : report.findings) kinds.first.push_back(finding.kind);
    for (const Finding& finding : report.warnings) kinds.second.push_back(finding.kind);
    return kinds;
  };
  const std::string here = "stream-race@cpp/faults_test.cpp:" + std::to_string(kRaceLine);
  EXPECT_EQ(outcome({}), std::pair(Kinds{stream_race}, Kinds{overflow}));
  EXPECT_EQ(outcome({.silence = "stream-race,overflow"}), std::pair(Kinds{}, Kinds{}));
  EXPECT_EQ(outcome({.warn = "stream-race@faults_*"}),
            std::pair(Kinds{}, Kinds{stream_race, overflow}));
  EXPECT_EQ(outcome({.silence = here, .fatal = "warnings,stream-race"}),
            std::pair(Kinds{overflow}, Kinds{}));
  EXPECT_EQ(outcome({.silence = "stream-race@faults_test.cpp:1,stream-race@test.cpp"}).first,
            Kinds{stream_race});
}

TEST(Rules, NonsenseIsRefusedBeforeAnythingRuns) {
  for (const Controls& controls : std::vector<Controls>{{.silence = "race"},
                                                        {.silence = "deadlock"},
                                                        {.warn = "overflow@"},
                                                        {.fatal = "overflow@a.py:x"},
                                                        {.faults = "kill"},
                                                        {.faults = "kill:rank=2:at=1"},
                                                        {.faults = "kill:rank=0:at=0"},
                                                        {.faults = "burn:rank=0:at=1"}}) {
    EXPECT_THROW(run({.controls = controls}, [](Rank&) { ADD_FAILURE(); }), std::invalid_argument);
  }
}

}  // namespace
}  // namespace manyrank
