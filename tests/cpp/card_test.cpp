// The CUDA kernel's body, and what is particular to ranks that share a card.

#include <numeric>

#include "hosts.h"
#include "manyrank/kernels/launch.h"
#include "manyrank/kernels/reduce.h"
#include "reference.h"

namespace manyrank::test {
namespace {

// A reduce to the last rank of the ring 0, 1, ..., which so folds its inputs in rank order.
kernels::Launch fold_in_order(int ranks, std::size_t count) {
  kernels::Launch launch{.ranks = ranks, .count = count, .first_receiver = ranks - 1};
  launch.channel_ends[0] = count;
  launch.ring_count = 1;
  std::iota(launch.rings[0].begin(), launch.rings[0].end(), 0);
  return launch;
}

TEST(KernelBody, EqualsTheScalarDefinition) {
  std::mt19937_64 random(6);
  for (const kernels::DataType type : reference::kAllTypes) {
    const std::size_t width = size_of(type);
    for (int trial = 0; trial < 240; ++trial) {
      const kernels::ReduceOp op = reference::kAllOps[trial % 6];
      const std::size_t count = trial < 12 ? 4099 : 1 + random() % 70;
      kernels::Launch launch = fold_in_order(1 + static_cast<int>(random() % 8), count);
      const bool averages = op == kernels::ReduceOp::avg && is_floating(type);
      launch.type = type;
      launch.op = averages ? kernels::ReduceOp::premul_sum : op;
      launch.fused = random() % 2 == 0;

      // Each buffer ends where its memory does, and half of them begin off a 16-byte boundary.
      std::vector<sim::Bytes> memory;
      const auto buffer = [&] {
        const std::size_t skew = random() % 2 * (random() % 16) / width * width;
        return memory.emplace_back(skew + count * width).data() + skew;
      };
      std::vector<kernels::Operand> operands;
      for (int rank = 0; rank < launch.ranks; ++rank) {
        std::byte* const input = buffer();
        reference::pack(type, reference::random_elements(type, count, random, trial / 6 % 2 == 0),
                        input);
        operands.push_back({input, reference::random_elements(type, 1, random, false)[0]});
        launch.inputs[rank] = input;
        launch.scales[rank] =
            averages ? to_element(type, 1.0 / launch.ranks) : operands.back().scale;
      }
      std::byte* const got = launch.outputs[launch.first_receiver] = buffer();
      std::byte* const expected = buffer();
      run_on_host(launch);
      reduce_scalar(type, op, operands, expected, count, {.fused = launch.fused});
      ASSERT_EQ(reference::unpack(type, got, count), reference::unpack(type, expected, count))
          << name_of(type) << " " << name_of(op) << ", trial " << trial;
    }
  }
}

Options on_emulated_gpu(int ranks) { return {.ranks = ranks, .on = emulated_gpu().on}; }

// Without this, the other tests would not show that the back end orders its queues.
TEST(EmulatedGpu, RefusesWorkThatNoEventOrders) {
  emulated_gpu();
  sim::CardShare share(sim::Card::get());
  std::byte* const block = share.allocate(4);
  sim::Card::Queue other = share.add_queue();
  share.card.fill(other, block, 1, 4);
  share.card.order(other, share.queue);
  share.card.fill(share.queue, block, 2, 4);
  EXPECT_THROW(share.card.fill(other, block, 3, 4), std::runtime_error);
}

TEST(SharedCard, EachRankHasItsOwnQuota) {
  Options options = on_emulated_gpu(2);
  options.device_memory = 4096;
  const Report report = run_in_test(options, [](manyrank::Rank& rank) {
    void* block = nullptr;
    EXPECT_EQ(ncclMemAlloc(&block, 4096), ncclSuccess);
    if (rank.index() == 1) (void)rank.upload(Floats{1});
  });
  ASSERT_EQ(report.findings.size(), 1) << report.to_text();
  EXPECT_EQ(report.findings[0].kind, FindingKind::out_of_memory);
  EXPECT_EQ(report.findings[0].ranks, std::vector{1});
}

TEST(SharedCard, WaitsThatNcclWouldNotMakeAreNoDeadlock) {
  const Report report = run_in_test(on_emulated_gpu(2), [](manyrank::Rank& rank) {
    std::array<ncclComm_t, 2> comms{rank.comm()};
    std::array<cudaStream_t, 2> streams{rank.stream()};
    ncclCommSplit(rank.comm(), 0, 0, &comms[1], nullptr);
    cudaStreamCreateWithFlags(&streams[1], cudaStreamNonBlocking);
    // The first two calls connect.
    for (const int which : {0, 1, rank.index(), 1 - rank.index()}) {
      float* const data = rank.upload(Floats{1});
      ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comms[which], streams[which]);
    }
  });
  ASSERT_EQ(report.findings.size(), 1) << report.to_text();
  EXPECT_EQ(report.findings[0].kind, FindingKind::unsupported_overlap);
  EXPECT_EQ(report.findings[0].ranks, (std::vector{0, 1}));
  EXPECT_NE(report.findings[0].message.find("without --on gpu"), std::string::npos);
}

TEST(SharedCard, TakesAReduceScatterOfSeparateBlocks) {
  const Report report = run_ranks(emulated_gpu(), 2, [](Rank& rank) {
    const auto out = rank.floats({0});
    Call call = rank.call(Op::reduce_scatter, out, out);
    call.in = {{rank.floats({1}).data(), 1}, {rank.floats({10}).data(), 1}};
    rank.run(call);
    EXPECT_EQ(rank.read(out), Floats{rank.index == 0 ? 2.0F : 20.0F});
  });
  EXPECT_TRUE(report.findings.empty()) << report.to_text();
}

TEST(SharedCard, RefusesWhatItCannotDo) {
  std::vector options{on_emulated_gpu(65), on_emulated_gpu(2), on_emulated_gpu(2)};
  options[1].host = Host::processes;
  options[2].profile.order = Order::exact;
  for (const Options& one : options) {
    EXPECT_THROW(run(one, [](manyrank::Rank&) {}), std::invalid_argument);
  }
}

}  // namespace
}  // namespace manyrank::test
