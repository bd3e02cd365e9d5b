// C calls that are rejected, in a program that ignores their return codes.

#include <array>
#include <functional>

#include "hosts.h"

namespace manyrank {
namespace {

struct Mistake {
  int line;
  std::function<void(Rank&, int* data)> make;
};

// The second statement of each keeps the compiler from making the first a tail call.
#define MISTAKE(...)                                                        \
  Mistake {                                                                 \
    __LINE__, []([[maybe_unused]] Rank& rank, [[maybe_unused]] int* data) { \
      __VA_ARGS__;                                                          \
      cudaGetLastError();                                                   \
    }                                                                       \
  }

TEST(InvalidCalls, EachIsAWarningWithItsRankAndLine) {
  const std::array mistakes{
      MISTAKE(ncclBcast(data, 1, ncclInt, 2, rank.comm(), nullptr)),
      MISTAKE(ncclSend(nullptr, 1, ncclInt, 0, rank.comm(), nullptr)),
      MISTAKE(ncclCommDestroy(rank.comm()), ncclBcast(data, 1, ncclInt, 0, rank.comm(), nullptr)),
      MISTAKE(cudaMemset(data, 0, 2 * sizeof(int))),
      MISTAKE(cudaFree(data), cudaFree(data)),
      MISTAKE(ncclGroupEnd()),
      MISTAKE(ncclGroupStart(), ncclBcast(data, 1, ncclInt, 0, rank.comm(), nullptr)),
  };
  for (const test::Hosting hosting : test::all_hosts()) {
    for (const Mistake& mistake : mistakes) {
      const Report report = run({.host = hosting}, [&](Rank& rank) {
        if (rank.index() == 1) mistake.make(rank, rank.upload<int>({1}));
      });
      ASSERT_EQ(report.warnings.size(), 1) << mistake.line << report.to_text();
      const Finding& warning = report.warnings[0];
      EXPECT_EQ(warning.kind, FindingKind::invalid_call);
      EXPECT_EQ(warning.ranks, std::vector{1});
      EXPECT_EQ(warning.sites.at(0).site.line, mistake.line);
      EXPECT_EQ(report.exit_status(), 0);
    }
  }
}

TEST(InvalidCalls, ARuleMakesThemFatal) {
  const Report report =
      run({.controls = {.fatal = "warnings"}}, [](Rank& /*rank*/) { cudaSetDevice(7); });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, FindingKind::invalid_call);
  EXPECT_EQ(report.findings[0].ranks, (std::vector{0, 1}));
}

MANYRANK_TEST(InvalidCalls, CodesThatCorrectProgramsExpectAreNone,
              {.device_memory = 1024, .controls = {.fatal = "warnings"}}) {
  void* block = nullptr;
  EXPECT_EQ(cudaMalloc(&block, 2048), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaDeviceEnablePeerAccess(1 - rank.index(), 0), cudaSuccess);
  EXPECT_EQ(cudaDeviceEnablePeerAccess(1 - rank.index(), 0), cudaErrorPeerAccessAlreadyEnabled);
}

}  // namespace
}  // namespace manyrank
