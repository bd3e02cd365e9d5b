#pragma once

// Runs one test body on thread ranks or on process ranks, over the one engine.

#include <gtest/gtest.h>

#include <functional>
#include <source_location>
#include <span>
#include <vector>

#include "manyrank/fakecomm/communicator.h"

namespace manyrank::test {

using fakecomm::Call;
using fakecomm::Op;
using Floats = std::vector<float>;

enum class Host : std::uint8_t { threads, processes };

// A rank with a communicator over all ranks.
struct Rank {
  Rank(sim::Context& context, int index, int size);

  std::span<float> floats(const Floats& values);
  // Waits for the stream.
  Floats read(std::span<const float> memory);
  // A call on float32 buffers, made at the caller's line. `count` is that of the smaller side.
  Call call(Op op, std::span<const float> in, std::span<float> out, int peer = 0,
            std::source_location where = std::source_location::current());
  void run(Call call) const { world.run(stream, std::move(call)); }

  sim::Context& context;
  int index;
  int size;
  sim::Stream stream;
  fakecomm::Communicator world;
};

// A failed expectation in a process rank shows as a rank-failed finding.
sim::Report run_ranks(Host host, int ranks, const std::function<void(Rank&)>& body);

class OnEachHost : public testing::TestWithParam<Host> {
 protected:
  static sim::Report run(int ranks, const std::function<void(Rank&)>& body) {
    return run_ranks(GetParam(), ranks, body);
  }
  static void run_clean(int ranks, const std::function<void(Rank&)>& body) {
    const sim::Report report = run(ranks, body);
    EXPECT_TRUE(report.findings.empty()) << report.to_text();
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a class name
#define MANYRANK_ON_EACH_HOST(Suite)                                 \
  class Suite : public OnEachHost {};                                \
  INSTANTIATE_TEST_SUITE_P(                                          \
      Hosts, Suite, testing::Values(Host::threads, Host::processes), \
      [](const auto& test) { return test.param == Host::threads ? "threads" : "processes"; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace manyrank::test
