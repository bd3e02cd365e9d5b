// The orders of reduction, against examples worked out from NCCL's source.

#include <filesystem>
#include <fstream>

#include "hosts.h"
#include "manyrank/fakecomm/plan.h"
#include "manyrank/gtest.h"
#include "reference.h"

namespace manyrank::fakecomm {
namespace {

using Counts = std::vector<std::uint64_t>;

Plan plan_for(const Profile& profile, DataType type, std::uint64_t count, int ranks,
              int per_node = 1) {
  std::vector<int> nodes(ranks);
  for (int rank = 0; rank < ranks; ++rank) nodes[rank] = rank / per_node;
  return make_plan(profile, {.op = Op::all_reduce, .type = type, .count = count}, nodes);
}

// "[begin,end) first,...,last" for each segment.
std::vector<std::string> ring_orders(const Plan& plan) {
  std::vector<std::string> lines;
  for (const Segment& segment : plan.segments) {
    const std::vector<int>& ring = plan.rings[segment.channel % plan.rings.size()];
    std::string line =
        "[" + std::to_string(segment.begin) + "," + std::to_string(segment.end) + ") ";
    for (std::size_t i = 1; i <= ring.size(); ++i)
      line += std::to_string(ring[(segment.last + i) % ring.size()]);
    lines.push_back(line);
  }
  return lines;
}

std::string expression(const Tree& tree, int rank) {
  std::string text = "x" + std::to_string(rank);
  for (const int child : tree.children[rank])
    text.insert(0, "(").append("+").append(expression(tree, child)).append(")");
  return text;
}

TEST(RingPlan, WorkedExamples) {
  using Lines = std::vector<std::string>;
  EXPECT_EQ(ring_orders(plan_for({}, DataType::float32, 10, 3)),
            (Lines{"[0,4) 120", "[4,8) 201", "[8,10) 012"}));
  EXPECT_EQ(ring_orders(plan_for({}, DataType::bfloat16, 100, 8)),
            (Lines{"[0,16) 12345670", "[16,32) 23456701", "[32,48) 34567012", "[48,64) 45670123",
                   "[64,80) 56701234", "[80,96) 67012345", "[96,100) 70123456"}));
  EXPECT_EQ(ring_orders(plan_for({}, DataType::float32, 4195305, 4)),
            (Lines{"[0,524288) 1230", "[524288,1048576) 2301", "[1048576,1572864) 3012",
                   "[1572864,2097152) 0123", "[2097152,2621440) 1230", "[2621440,3145728) 2301",
                   "[3145728,3670016) 3012", "[3670016,4194304) 0123", "[4194304,4194556) 1230",
                   "[4194556,4194808) 2301", "[4194808,4195060) 3012", "[4195060,4195305) 0123"}));
  EXPECT_EQ(ring_orders(plan_for({.rings = {{1, 0, 2}}}, DataType::float32, 8, 3)),
            (Lines{"[0,4) 210", "[4,8) 102"}));
}

TEST(RingPlan, ChunkSizesFollowTheProtocolAndTheBuffer) {
  const auto chunk = [](const Profile& profile) {
    return plan_for(profile, DataType::int8, 1U << 24U, 2).segments[0].end;
  };
  EXPECT_EQ(chunk({.protocols = "LL"}), 32768);
  EXPECT_EQ(chunk({.protocols = "^simple,ll"}), 576000);
  EXPECT_EQ(chunk({.protocols = "ll;allreduce:simple"}), 2097152);
  EXPECT_EQ(chunk({.buffer_bytes = {65536, 524288, 4915200}}), 32768);
}

TEST(ChannelPlan, WorkedExamples) {
  const auto parts = [](int version, std::uint64_t count) {
    Counts counts;
    for (const Segment& segment :
         plan_for({.channels = 4, .version = version}, DataType::float32, count, 2).segments) {
      counts.resize(segment.channel + 1);
      counts.back() += segment.end - segment.begin;
    }
    return counts;
  };
  EXPECT_EQ(parts(22809, 100000), (Counts{26624, 26624, 26624, 20128}));
  EXPECT_EQ(parts(22902, 100000), (Counts{28672, 28672, 28672, 13984}));
  EXPECT_EQ(parts(22809, 20000), (Counts{10240, 9760}));
  EXPECT_EQ(parts(22902, 20000), (Counts{12288, 7712}));
  EXPECT_EQ(parts(22809, 10000), Counts{10000});
}

TEST(TreePlan, WorkedExamples) {
  const auto tree = [](int ranks, int per_node, int which = 0) {
    const Plan plan =
        plan_for({.algorithms = "ring;allreduce:tree"}, DataType::float32, 1, ranks, per_node);
    return expression(plan.trees[which], plan.trees[which].root);
  };
  EXPECT_EQ(tree(3, 1), "(x0+(x2+x1))");
  EXPECT_EQ(tree(4, 1), "(x0+((x2+x1)+x3))");
  EXPECT_EQ(tree(8, 1), "(x0+((x4+((x2+x1)+x3))+((x6+x5)+x7)))");
  EXPECT_EQ(tree(3, 3), "(x0+(x1+x2))");
  EXPECT_EQ(tree(4, 1, 1), "(x3+((x1+x2)+x0))");
  EXPECT_EQ(tree(3, 1, 1), "(x1+(x0+x2))");
  EXPECT_EQ(tree(8, 2), "((x0+x1)+((x4+(x5+(x2+x3)))+(x6+x7)))");
}

TEST(TreePlan, TheFirstHalfOfTheChannelsTakesTheFirstTree) {
  const Profile profile{.algorithms = "ring;allreduce:tree", .channels = 4};
  std::vector<int> roots;
  for (const Tree& tree : plan_for(profile, DataType::float32, 1, 4).trees) {
    roots.push_back(tree.root);
  }
  EXPECT_EQ(roots, (std::vector{0, 0, 3, 3}));
}

// Here xd is the rank that lies d before the one that gets the result.
TEST(PatPlan, WorkedExamples) {
  const auto plan = [](int ranks, std::uint64_t count) {
    std::vector<int> nodes(ranks);
    std::iota(nodes.begin(), nodes.end(), 0);
    return make_plan({.algorithms = "PAT"}, {.op = Op::reduce_scatter, .count = count}, nodes);
  };
  EXPECT_EQ(expression(plan(3, 64).trees[0], 0), "((x0+x2)+x1)");
  EXPECT_EQ(expression(plan(5, 64).trees[0], 0), "(((x0+(x2+x3))+x4)+x1)");
  EXPECT_EQ(expression(plan(8, 64).trees[0], 0), "(((x0+(x2+x3))+((x4+(x6+x7))+x5))+x1)");
  // With large blocks, fewer subtrees fit the buffers at once.
  EXPECT_EQ(plan(64, 64).trees[0].children[0], (std::vector{2, 4, 8, 16, 32, 1}));
  EXPECT_EQ(plan(64, 1U << 20U).trees[0].children[0], (std::vector{4, 2, 8, 16, 32, 1}));
}

// What every rank gets from all-reducing `inputs`, one vector for each rank.
template <typename T>
std::vector<T> all_reduce(Options options, const std::vector<std::vector<T>>& inputs,
                          ncclDataType_t type, ncclRedOp_t op = ncclSum) {
  std::vector<std::vector<T>> results(inputs.size());
  options.ranks = static_cast<int>(inputs.size());
  const Report report = run(options, [&](Rank& rank) {
    const std::vector<T>& own = inputs[rank.index()];
    T* const data = rank.upload(own);
    ncclAllReduce(data, data, own.size(), type, op, rank.comm(), rank.stream());
    results[rank.index()] = rank.download(data, own.size());
  });
  EXPECT_EQ(report.checked_calls, inputs.size()) << report.to_text();
  EXPECT_EQ(std::ranges::count(results, results[0]), std::ssize(inputs));
  return results[0];
}

std::vector<std::vector<float>> random_floats(int ranks, std::size_t count) {
  std::mt19937 random(7);
  std::vector<std::vector<float>> inputs(ranks, std::vector<float>(count));
  for (auto& input : inputs)
    std::ranges::generate(input, [&] { return std::normal_distribution<float>()(random); });
  return inputs;
}

TEST(Orders, TheTreeFusesOnlyItsFirstChild) {
  const Options options{.nodes = 5, .profile = {.algorithms = "ring;allreduce:tree"}};
  const auto x = random_floats(5, 200);
  const std::vector<float> sum = all_reduce(options, x, ncclFloat);
  const std::vector<float> mean = all_reduce(options, x, ncclFloat, ncclAvg);
  for (std::size_t i = 0; i < sum.size(); ++i) {
    const float s = 0.2F;
    ASSERT_EQ(sum[i], x[0][i] + (x[4][i] + ((x[2][i] + x[1][i]) + x[3][i])));
    ASSERT_EQ(mean[i],
              std::fma(x[0][i], s,
                       std::fma(x[4][i], s, std::fma(x[2][i], s, x[1][i] * s) + x[3][i] * s)));
  }
  EXPECT_EQ(all_reduce<int>(options, {{1}, {2}, {3}, {4}, {9}}, ncclInt, ncclAvg)[0], 3);
}

TEST(Orders, EachChannelHasItsOwnRing) {
  const auto x = random_floats(3, 20000);  // parts of 10240 and 9760, in chunks of 3416 and 3256
  const auto sum =
      all_reduce({.profile = {.channels = 4, .rings = {{0, 1, 2}, {0, 2, 1}}}}, x, ncclFloat);
  for (std::size_t i = 0; i < sum.size(); ++i) {
    const std::size_t last = i < 10240 ? i / 3416 : std::array{0, 2, 1}.at((i - 10240) / 3256);
    ASSERT_EQ(sum[i], (x[(last + 1) % 3][i] + x[(last + 2) % 3][i]) + x[last][i]) << i;
  }
}

TEST(Orders, TheCardTakesEachChannelsTree) {
  const auto x = random_floats(4, 40000);
  Options options{.nodes = 4, .profile = {.algorithms = "ring;allreduce:tree", .channels = 4}};
  options.on = test::emulated_gpu().on;
  const std::vector<float> sum = all_reduce(options, x, ncclFloat);
  for (std::size_t i = 0; i < sum.size(); ++i) {  // parts of 10240
    ASSERT_EQ(sum[i], i < 20480 ? x[0][i] + ((x[2][i] + x[1][i]) + x[3][i])
                                : x[3][i] + ((x[1][i] + x[2][i]) + x[0][i]))
        << i;
  }
}

TEST(Orders, Ll128FusesTheFirstDoubleOfAPackAndFourWholePacks) {
  std::vector<std::vector<double>> x;
  for (const auto& own : random_floats(3, 720)) x.emplace_back(own.begin(), own.end());
  const auto mean = all_reduce({.profile = {.protocols = "LL128"}}, x, ncclDouble, ncclAvg);
  for (std::size_t i = 0; i < mean.size(); ++i) {  // in chunks of 240
    const bool is_fused = i % 2 == 0 || std::set<std::size_t>{15, 31, 47, 63}.contains(i % 120);
    const auto add = [&](std::size_t step, double sum) {
      const double own = x[(i / 240 + step) % 3][i];
      return is_fused ? std::fma(own, 1.0 / 3, sum) : own * (1.0 / 3) + sum;
    };
    ASSERT_EQ(mean[i], add(3, add(2, add(1, 0)))) << i;
  }
}

TEST(Orders, NvlsRoundsOnceAndSaysSo) {
  const Report report = run({.ranks = 3, .profile = {.algorithms = "NVLS"}}, [](Rank& rank) {
    auto* const data = rank.upload<float>({rank.index() == 1 ? 1.0F : 0x1p-24F});
    ncclAllReduce(data, data, 1, ncclFloat, ncclSum, rank.comm(), rank.stream());
    EXPECT_EQ(rank.download(data, 1)[0], 1 + 0x1p-23F);  // a ring would give 1
  });
  EXPECT_NE(report.to_text().find("NVLS adds inside the switch"), std::string::npos);
}

TEST(Orders, TheProfileCanNameALog) {
  const std::string log = testing::TempDir() + "manyrank-" + std::to_string(getpid()) + ".log";
  std::ofstream(log) << "a:1:2 [0] NCCL INFO Channel 00/01 : 0 2 1\n"
                        "a:1:1 [0] NCCL INFO AllReduce: 16 Bytes -> Algo RING proto LL "
                        "channel{Lo..Hi}={0..0}\n";
  const auto y = random_floats(3, 4);
  const Options like{.profile = {.like = log}};
  const std::vector<float> mean = all_reduce(like, y, ncclFloat, ncclAvg);
  const float s = 1.0F / 3;
  for (std::size_t i = 0; i < mean.size(); ++i) {
    EXPECT_EQ(mean[i], std::fma(y[0][i], s, std::fma(y[1][i], s, y[2][i] * s)));
  }
  EXPECT_NE(mean, all_reduce({}, y, ncclFloat, ncclAvg));
  std::filesystem::remove(log);
  EXPECT_THROW(run(like, [](Rank&) {}), std::invalid_argument);
}

TEST(Orders, Sm80DoesNotFuseBfloat16) {
  const reference::Hop hop(DataType::bfloat16);
  std::mt19937_64 random(3);
  int differences = 0;
  for (int round = 0; round < 8; ++round) {
    const auto bits = reference::random_elements(DataType::bfloat16, 24, random, false);
    std::vector<std::vector<std::uint16_t>> x(3);
    for (std::size_t i = 0; i < bits.size(); ++i) x[i / 8].push_back(bits[i]);
    const auto separate = all_reduce({.profile = {.architecture = 80}}, x, ncclBfloat16, ncclAvg);
    differences += separate != all_reduce({}, x, ncclBfloat16, ncclAvg) ? 1 : 0;
    for (int i = 0; i < 8; ++i) {
      const auto third = [&](int rank) { return hop.multiply(x[rank][i], hop.of(1.0 / 3)); };
      ASSERT_EQ(separate[i], hop.combine(ReduceOp::sum, third(0),
                                         hop.combine(ReduceOp::sum, third(2), third(1))));
    }
  }
  EXPECT_GT(differences, 0);
}

TEST(Orders, ExactRoundsOnce) {
  const Options exact{.profile = {.order = Order::exact}};
  EXPECT_EQ(all_reduce<double>(
                exact, {{1e308, 1}, {1e308, 0x1p-53}, {-1e308, 0x1p-500}, {-1e308, 0}, {1e-308, 0}},
                ncclDouble),
            (std::vector{1e-308, 1 + 0x1p-52}));
  // 256 + 1 + 2^-100 is just above a tie of bfloat16.
  EXPECT_EQ(all_reduce<std::uint16_t>(exact, {{0x4380}, {0x3F80}, {0x0D80}}, ncclBfloat16)[0],
            0x4381);

  // Integers of 24 bits: a double holds their sums exactly, and products of two.
  std::mt19937 random(5);
  std::vector<std::vector<float>> x(7, std::vector<float>(300));
  for (auto& input : x)
    std::ranges::generate(input, [&] { return static_cast<float>(random() >> 8U); });
  const auto mean = all_reduce(exact, x, ncclFloat, ncclAvg);
  const auto product = all_reduce<float>(exact, {x[0], x[1]}, ncclFloat, ncclProd);
  for (std::size_t i = 0; i < mean.size(); ++i) {
    double total = 0;
    for (const auto& input : x) total += input[i];
    ASSERT_EQ(mean[i], static_cast<float>(total / 7));
    ASSERT_EQ(product[i], static_cast<float>(double{x[0][i]} * x[1][i]));
  }
}

TEST(Orders, ShuffledDependsOnItsSeedAlone) {
  const auto x = random_floats(6, 64);
  const auto with_seed = [&](std::uint64_t seed) {
    return all_reduce({.profile = {.order = Order::shuffled, .seed = seed}}, x, ncclFloat);
  };
  const auto first = with_seed(1);
  EXPECT_EQ(first, with_seed(1));
  EXPECT_NE(first, with_seed(2));
  for (std::size_t i = 0; i < first.size(); ++i) {
    EXPECT_NEAR(first[i], x[0][i] + x[1][i] + x[2][i] + x[3][i] + x[4][i] + x[5][i], 1e-5);
  }
}

TEST(Orders, WhatCannotBeReproducedIsRefusedByName) {
  const std::vector<std::pair<Profile, std::string>> cases{
      {{.algorithms = "NVLS"}, "NCCL_ALGO=NVLS"},
      {{.algorithms = "pat"}, "PAT needs"},
      {{.algorithms = "Tree"}, "no algorithm"},
      {{.protocols = "LL128", .architecture = 100}, "under LL128"}};
  for (const auto& one : cases) {
    run_in_test({.ranks = 2, .profile = one.first}, [&](Rank& rank) {
      auto* const data = rank.upload<float>({1, 2, 3});
      EXPECT_EQ(ncclReduceScatter(data, data + 2, 1, ncclFloat, ncclAvg, rank.comm(), nullptr),
                ncclInvalidUsage);
      EXPECT_NE(std::string(ncclGetLastError(nullptr)).find(one.second), std::string::npos);
    });
  }
  EXPECT_THROW(Profile{.algorithms = "allreduce:tree;ring"}.check(), std::invalid_argument);
}

TEST(Orders, TheConfigLimitsTheChannels) {
  const auto x = random_floats(3, 20000);
  const auto sum_with = [&](int channels, int fewest, int most) {
    std::vector<float> sum;
    ncclUniqueId id;
    run({.ranks = 1}, [&](Rank&) { ncclGetUniqueId(&id); });
    run({.ranks = 3, .profile = {.channels = channels}}, [&](Rank& rank) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.minCTAs = fewest;
      config.maxCTAs = most;
      ncclComm_t comm = nullptr;
      ncclCommInitRankConfig(&comm, 3, id, rank.index(), &config);
      float* const data = rank.upload(x[rank.index()]);
      ncclAllReduce(data, data, x[0].size(), ncclFloat, ncclSum, comm, rank.stream());
      if (rank.index() == 0) sum = rank.download(data, x[0].size());
    });
    return sum;
  };
  EXPECT_EQ(sum_with(4, 1, 1), all_reduce({}, x, ncclFloat));
  EXPECT_EQ(sum_with(1, 4, 8), all_reduce({.profile = {.channels = 4}}, x, ncclFloat));
  EXPECT_NE(sum_with(1, 4, 8), sum_with(1, 1, 8));
}

}  // namespace
}  // namespace manyrank::fakecomm
