#include "mlp.h"

namespace manyrank::test {
namespace {

MANYRANK_TORCH_TEST(TorchRanks, EachHasItsDeviceAndItsOwnRandomState, 3) {
  const at::Tensor own = at::randn({4}, at::kCUDA);
  EXPECT_EQ(own.device(), c10::Device(at::kCUDA, rank.index()));
  at::Tensor seeded;
  rank.with_seed(5,
                 [&] { seeded = at::randn({4}).to(rank.device()).add(at::randn({4}, at::kCUDA)); });
  const at::Tensor first = seeded.clone();
  parallel::Group(rank.world()).broadcast(first, 0).wait();
  EXPECT_TRUE(first.equal(seeded));
}

TEST(TorchRanks, AMismatchNamesTheTestsOwnLine) {
  const int line = __LINE__ + 3;
  const Report report = run_torch({.ranks = 3}, [](TorchRank& rank) {
    const at::Tensor values = at::randn({rank.index() == 2 ? 5 : 4}, rank.device());
    parallel::Group(rank.world()).all_reduce(values).wait();
    values.cpu();
  });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, FindingKind::collective_mismatch);
  EXPECT_EQ(report.findings[0].ranks, (std::vector{0, 1, 2}));
  EXPECT_THAT(report.findings[0].message, testing::HasSubstr(c10::str("ranks_test.cpp:", line)));
}

TEST(TorchRanks, RunningOutOfMemoryIsAFinding) {
  const Report report = run_torch({.ranks = 2, .device_memory = 4096}, [](TorchRank& rank) {
    at::randn({rank.index() == 1 ? 2000 : 1}, rank.device());
  });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, FindingKind::out_of_memory);
  EXPECT_EQ(report.findings[0].ranks, std::vector{1});
}

}  // namespace
}  // namespace manyrank::test
