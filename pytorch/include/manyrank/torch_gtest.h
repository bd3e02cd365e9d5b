#pragma once

// GoogleTest tests of LibTorch code. The body sees `manyrank::TorchRank& rank`.
//
//   MANYRANK_TORCH_TEST(Ddp, AveragesGradients, 2, 3, 5) { ... }    once for each size

#include <gtest/gtest.h>

#include "manyrank/torch.h"

namespace manyrank {

// For EXPECT_TRUE: no finding, not even a warning. A failure shows the report.
inline testing::AssertionResult is_clean(const Report& report) {
  return testing::AssertionResult(report.findings.empty() && report.warnings.empty())
         << "\n"
         << report.to_text();
}

// run_torch inside a test: a failed expectation names its rank. The findings are the caller's.
inline Report run_torch_in_test(const Options& options,
                                const std::function<void(TorchRank&)>& body) {
  return run_torch(options, [&](TorchRank& rank) {
    SCOPED_TRACE(testing::Message() << "on rank " << rank.index() << " of " << rank.size());
    body(rank);
  });
}

}  // namespace manyrank

#define MANYRANK_TORCH_TEST(suite, name, ...)                                            \
  static void manyrank_##suite##_##name(::manyrank::TorchRank&);                         \
  TEST(suite, name) {                                                                    \
    for (const int ranks : {__VA_ARGS__}) {                                              \
      EXPECT_TRUE(::manyrank::is_clean(                                                  \
          ::manyrank::run_torch_in_test({.ranks = ranks}, &manyrank_##suite##_##name))); \
    }                                                                                    \
  }                                                                                      \
  static void manyrank_##suite##_##name([[maybe_unused]] ::manyrank::TorchRank& rank)
