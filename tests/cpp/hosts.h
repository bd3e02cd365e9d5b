#pragma once

// Runs one test body on each kind of rank, over the one engine.

#include <gtest/gtest.h>

#include <functional>
#include <source_location>
#include <span>
#include <vector>

#include "manyrank/fakecomm/communicator.h"
#include "manyrank/gtest.h"

namespace manyrank::test {

using fakecomm::Call;
using fakecomm::Op;
using Floats = std::vector<float>;

// A rank, through the C++ interfaces, with a communicator over all ranks.
struct Rank {
  Rank(sim::Context& context, int index, int size, const Profile& profile);

  std::span<float> floats(const Floats& values);
  // Waits for the stream.
  Floats read(std::span<const float> memory);
  // A call on float32 buffers, made at the caller's line. `count` is that of the smaller side.
  Call call(Op op, std::span<const float> in, std::span<float> out, int peer = 0,
            std::source_location where = std::source_location::current());
  void run(Call call) const { world.run(stream, std::move(call)); }
  // `world`, and another communicator of all ranks. Both have made their first collective.
  [[nodiscard]] std::vector<fakecomm::Communicator> two_connected() const;

  sim::Context& context;
  int index;
  int size;
  sim::Stream stream;
  fakecomm::Communicator world;
};

struct Hosting {
  Hosting(Host host, On on = On::cpu) : host(host), on(on) {}
  operator Host() const { return host; }

  Host host;
  On on;
};

sim::Report run_ranks(Hosting hosting, int ranks, const std::function<void(Rank&)>& body,
                      const Profile& profile = {});

std::vector<Hosting> all_hosts();
// The CUDA back end, with the runtime stand-in as its card.
Hosting emulated_gpu();
std::string host_name(const testing::TestParamInfo<Hosting>& test);

class OnEachHost : public testing::TestWithParam<Hosting> {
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
#define MANYRANK_ON_EACH_HOST(Suite)  \
  class Suite : public OnEachHost {}; \
  INSTANTIATE_TEST_SUITE_P(Hosts, Suite, testing::ValuesIn(all_hosts()), host_name)
#define MANYRANK_ON_EACH_BACK_END(Suite) \
  MANYRANK_ON_EACH_HOST(Suite);          \
  INSTANTIATE_TEST_SUITE_P(Cuda, Suite, testing::Values(emulated_gpu()), host_name)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace manyrank::test
