// manyrank::run and the GoogleTest macros.

#include <atomic>
#include <fstream>

#include "hosts.h"

namespace manyrank::test {
namespace {

MANYRANK_ON_EACH_HOST(Framework);

// The failures that `body` adds to the current test, which then does not fail.
std::vector<std::string> failures_of(const std::function<void()>& body) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(
        testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS, &results);
    body();
  }
  std::vector<std::string> messages(results.size());
  for (int i = 0; i < results.size(); ++i) messages[i] = results.GetTestPartResult(i).message();
  return messages;
}

void fails_on_rank_two(manyrank::Rank& rank) { EXPECT_NE(rank.index(), 2) << "on purpose"; }

TEST_P(Framework, AFailedExpectationNamesItsRank) {
  const auto failures = failures_of([] {
    detail::run_test(&fails_on_rank_two, std::nullopt, "f", 1, {.ranks = 4, .host = GetParam()});
  });
  ASSERT_EQ(failures.size(), 1);
  EXPECT_NE(failures[0].find("rank 2"), std::string::npos) << failures[0];
  EXPECT_NE(failures[0].find("on purpose"), std::string::npos);
}

void disagrees(manyrank::Rank& rank) {
  int* const data = rank.upload<int>({1, 2});
  ncclAllReduce(data, data, 1 + rank.index(), ncclInt, ncclSum, rank.comm(), rank.stream());
  EXPECT_EQ(cudaStreamSynchronize(rank.stream()), cudaSuccess);
  rank.synchronize();
  std::abort();
}
constexpr int kDisagreement = __LINE__ - 5;

TEST_P(Framework, AFindingIsTheOnlyFailureAndHasItsLine) {
  const Options options{.ranks = 2, .host = GetParam()};
  const auto failures =
      failures_of([&] { detail::run_test(&disagrees, std::nullopt, "f", 1, options); });
  ASSERT_EQ(failures.size(), 1);
  EXPECT_NE(failures[0].find("collective-mismatch"), std::string::npos) << failures[0];

  const Finding finding = run_in_test(options, &disagrees).findings.at(0);
  EXPECT_EQ(finding.ranks, (std::vector{0, 1}));
  EXPECT_TRUE(finding.sites.at(1).site.file.ends_with("framework_test.cpp"));
  EXPECT_EQ(finding.sites.at(1).site.line, kDisagreement);
}

TEST_P(Framework, AnExpectedFindingMustHappen) {
  const auto failures = failures_of([] {
    detail::run_test([](manyrank::Rank&) {}, FindingKind::deadlock, "f", 1, {.host = GetParam()});
  });
  ASSERT_EQ(failures.size(), 1);
  EXPECT_NE(failures[0].find("expected deadlock"), std::string::npos);
}

TEST_P(Framework, PollingForeverMeetsTheWatchdog) {
  const auto poll = [](manyrank::Rank& rank) {
    int* const blocks = rank.upload<int>({0, 0, 0, 0});
    ncclAlltoAll(blocks, blocks + 2, 1, ncclInt, rank.comm(), rank.stream());  // connects
    ncclSend(rank.upload<int>({1}), 1, ncclInt, 1 - rank.index(), rank.comm(), rank.stream());
    while (cudaStreamQuery(rank.stream()) == cudaErrorNotReady) {
    }
  };
  const Report report = manyrank::run({.host = GetParam(), .timeout_seconds = 0.5}, poll);
  EXPECT_EQ(report.findings.at(0).kind, FindingKind::stall);
  EXPECT_EQ(report.findings.at(0).ranks, (std::vector{0, 1}));
}

TEST_P(Framework, EachRankKeepsItsOwnExceptionWhileItWaits) {
  const Report report = run_in_test({.ranks = 3, .host = GetParam()}, [](manyrank::Rank& rank) {
    int* const data = rank.upload<int>({1});
    try {
      try {
        throw std::runtime_error(std::to_string(rank.index()));
      } catch (...) {
        ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
        rank.synchronize();
        throw;
      }
    } catch (const std::runtime_error& error) {
      EXPECT_EQ(error.what(), std::to_string(rank.index()));
    }
  });
  EXPECT_EQ(report.exit_status(), 0) << report.to_text();
}

TEST(Run, AFindingUnwindsEveryRank) {
  std::atomic<int> unwound = 0;
  const Report report = manyrank::run({.ranks = 4}, [&](manyrank::Rank& rank) {
    const std::shared_ptr<void> guard(nullptr, [&](void*) { ++unwound; });
    int* const data = rank.upload<int>({1});
    ncclRecv(data, 1, ncclInt, (rank.index() + 1) % 4, rank.comm(), rank.stream());
    rank.synchronize();
    unwound = -100;
  });
  EXPECT_EQ(report.findings.at(0).kind, FindingKind::deadlock);
  EXPECT_EQ(unwound, 4);
}

TEST(Run, RefusesOptionsThatMakeNoSense) {
  const auto idle = [](manyrank::Rank&) {};
  EXPECT_THROW(manyrank::run({.ranks = 0}, idle), std::invalid_argument);
  EXPECT_THROW(manyrank::run({.ranks = 8, .nodes = 3}, idle), std::invalid_argument);
  EXPECT_THROW(manyrank::run({.profile = {.algorithms = "star"}}, idle), std::invalid_argument);
}

MANYRANK_TEST(Macro, SpreadsRanksOverNodes, {.ranks = 6, .nodes = 2}) {
  int device = -1;
  ASSERT_EQ(cudaGetDevice(&device), cudaSuccess);
  EXPECT_EQ(std::pair(rank.node(), device), std::pair(rank.index() / 3, rank.index() % 3));
}

#ifndef __SANITIZE_THREAD__
void sum_split_and_pass_on(manyrank::Rank& rank) {
  const int size = rank.size();
  int* const data = rank.upload<int>({rank.index(), 1, rank.index(), -1});
  ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
  ncclComm_t column = nullptr;
  ncclCommSplit(rank.comm(), rank.index() % 64, 0, &column, nullptr);
  ncclAllReduce(data + 1, data + 1, 1, ncclInt, ncclSum, column, rank.stream());
  ncclGroupStart();
  ncclSend(data + 2, 1, ncclInt, (rank.index() + 1) % size, rank.comm(), rank.stream());
  ncclRecv(data + 3, 1, ncclInt, (rank.index() + size - 1) % size, rank.comm(), rank.stream());
  ncclGroupEnd();
  EXPECT_EQ(rank.download(data, 4), (std::vector{size * (size - 1) / 2, size / 64, rank.index(),
                                                 (rank.index() + size - 1) % size}));
}

TEST(Fibers, FourThousandRanksFitInAGibibyte) {
  std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
  const Report report = run_in_test({.ranks = 4096, .host = Host::fibers}, &sum_split_and_pass_on);
  EXPECT_EQ(report.checked_calls, 5 * 4096) << report.to_text();

  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int kibibytes = 0;
  ASSERT_TRUE(status >> kibibytes);
  RecordProperty("peak_mebibytes", kibibytes / 1024);
  EXPECT_LT(kibibytes, 1 << 20);
}
#endif

}  // namespace
}  // namespace manyrank::test
