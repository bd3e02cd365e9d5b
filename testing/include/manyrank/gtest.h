#pragma once

// GoogleTest tests whose body runs on several ranks. The body sees `manyrank::Rank& rank`.
//
//   MANYRANK_TEST(Ring, PassesToNeighbour, 4) { ... }
//   MANYRANK_TEST(Ring, AnySize, 1, 2, 7) { ... }               once for each size
//   MANYRANK_TEST(Ring, Huge, {.ranks = 4096, .host = manyrank::Host::fibers}) { ... }
//   MANYRANK_TEST_FINDS(Ring, SendsFirst, deadlock, 2) { ... }  passes only with that finding

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "manyrank/run.h"
#include "manyrank/sim/explanation.h"

namespace manyrank {
namespace detail {

// Takes over GoogleTest's results while ranks run, to give them back with the ranks' names.
class RankResults : testing::ScopedFakeTestPartResultReporter {
 public:
  using Result = testing::TestPartResult;
  using Key = std::tuple<std::string, int, std::string, Result::Type>;
  using Ranks = std::map<Key, std::vector<int>>;

  explicit RankResults(Ranks& results)
      : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr), results_(results) {}

  void ReportTestPartResult(const Result& result) override {
    const Rank* const rank = Rank::current();
    // What fails after a finding only follows from it.
    if (result.passed() || (rank != nullptr && rank->is_aborted())) return;
    const std::lock_guard lock(mutex_);
    const char* const file = result.file_name();
    auto& ranks = results_[{file != nullptr ? file : "", result.line_number(), result.message(),
                            result.type()}];
    if (rank != nullptr) ranks.push_back(rank->index());
  }

 private:
  std::mutex mutex_;
  Ranks& results_;
};

}  // namespace detail

// manyrank::run inside a test: a failed expectation names its ranks. The findings are the caller's.
inline Report run_in_test(const Options& options, const std::function<void(Rank&)>& body) {
  detail::RankResults::Ranks results;
  Report report;
  {
    const detail::RankResults interceptor(results);
    report = run(options, [&](Rank& rank) {
      body(rank);
      if (options.host != Host::processes || results.empty()) return;
      // This process's results end with it, so the first travels as a finding.
      const auto& [file, line, message, type] = results.begin()->first;
      rank.fail(message, file, line);
    });
  }
  for (const auto& [key, ranks] : results) {
    const auto& [file, line, message, type] = key;
    const std::string who = ranks.empty() ? ""
                                          : "On " + sim::name_ranks(ranks) + " of " +
                                                std::to_string(options.ranks) + ": ";
    GTEST_MESSAGE_AT_(file.c_str(), line, (who + message).c_str(), type);
  }
  return report;
}

// Fails the test unless the run's first finding is of the expected kind, or there is none. A
// warning can be expected too. Others are only printed.
inline void expect_findings(const Report& report, std::optional<FindingKind> expected,
                            const char* file, int line) {
  const auto found =
      report.findings.empty() ? std::nullopt : std::optional(report.findings[0].kind);
  if (!found && expected && std::ranges::count(report.warnings, *expected, &Finding::kind) != 0)
    return;
  if (found == expected && !report.warnings.empty()) std::cerr << report.to_text();
  if (found == expected) return;
  ADD_FAILURE_AT(file, line) << "With " << sim::counted(report.ranks, "rank") << ", expected "
                             << (expected ? name_of(*expected) : "no finding") << ", but:\n"
                             << report.to_text();
}

namespace detail {

inline void run_test(void (*body)(Rank&), std::optional<FindingKind> expected, const char* file,
                     int line, const Options& options) {
  expect_findings(run_in_test(options, body), expected, file, line);
}

template <std::convertible_to<int>... Sizes>
void run_test(void (*body)(Rank&), std::optional<FindingKind> expected, const char* file, int line,
              Sizes... sizes) {
  (run_test(body, expected, file, line, Options{.ranks = static_cast<int>(sizes)}), ...);
}

}  // namespace detail
}  // namespace manyrank

#define MANYRANK_TEST_EXPECTING_(suite, name, expected, ...)                               \
  static void manyrank_##suite##_##name(::manyrank::Rank&);                                \
  TEST(suite, name) {                                                                      \
    ::manyrank::detail::run_test(&manyrank_##suite##_##name, expected, __FILE__, __LINE__, \
                                 __VA_ARGS__);                                             \
  }                                                                                        \
  static void manyrank_##suite##_##name([[maybe_unused]] ::manyrank::Rank& rank)

#define MANYRANK_TEST(suite, name, ...) \
  MANYRANK_TEST_EXPECTING_(suite, name, std::nullopt, __VA_ARGS__)
#define MANYRANK_TEST_FINDS(suite, name, kind, ...) \
  MANYRANK_TEST_EXPECTING_(suite, name, ::manyrank::FindingKind::kind, __VA_ARGS__)
