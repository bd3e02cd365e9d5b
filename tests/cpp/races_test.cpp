// The two checks that reason about order, each against a model that tries everything.

#include <manyrank/gtest.h>

#include <bitset>
#include <numeric>
#include <random>
#include <set>

#include "manyrank/sim/access_search.h"
#include "manyrank/sim/context.h"

namespace manyrank {
namespace {

constexpr int kStreams = 3;
constexpr int kActions = 60;
constexpr int kBytes = 96;

// Remembers every use, with all the uses that come before it.
struct OrderModel {
  using Before = std::bitset<kActions>;
  struct Use {
    std::bitset<kBytes> bytes;
    bool writes;
  };

  std::vector<Use> uses;
  std::array<Before, kStreams> streams;
  Before host;

  bool races(int stream, const Use& use) {
    const Before before = streams[stream] | host;
    bool found = false;
    for (std::size_t earlier = 0; earlier < uses.size(); ++earlier) {
      found |= !before[earlier] && (uses[earlier].bytes & use.bytes).any() &&
               (uses[earlier].writes || use.writes);
    }
    streams[stream].set(uses.size());
    uses.push_back(use);
    return found;
  }
};

TEST(Races, AreFoundAtTheFirstUseThatTheModelFinds) {
  int racing = 0;
  for (int seed = 0; seed < 400; ++seed) {
    bool expected = false;
    bool stopped_in_time = true;
    const Report report = run({.ranks = 1}, [&](Rank& rank) {
      std::mt19937 random(seed);
      sim::Context& context = rank.context();
      const sim::Address block = sim::address_of(context.allocate(0, kBytes));
      OrderModel model;
      std::vector<std::pair<sim::Event, OrderModel::Before>> events(1);
      for (int action = 0; action < kActions; ++action) {
        const int index = static_cast<int>(random() % (random() % 4 == 0 ? kStreams : 1));
        const sim::Stream stream{0, 100 + index};
        const auto [event, before] =
            events[events.size() - 1 - random() % std::min<std::size_t>(2, events.size())];
        const auto choice = random() % 12;
        if (choice < 2) {
          events.emplace_back(context.record(stream), model.streams[index]);
        } else if (choice < 4) {
          context.wait(stream, event);
          model.streams[index] |= before;
        } else if (choice == 4) {
          context.synchronize(event);
          model.host |= before;
        } else {
          const std::uint64_t begin = random() % 48;
          const sim::Pattern pattern{1 + random() % 2, {{4 + random() % 8, 1 + random() % 4}}};
          const auto [stride, count, picks] = pattern.axes[0];
          const bool writes = random() % 16 == 0;
          const bool is_whole = random() % 60 == 0;
          OrderModel::Use use{.writes = writes};
          for (std::uint64_t i = 0; i < count * pattern.run; ++i)
            use.bytes.set(begin + i / pattern.run * stride + i % pattern.run);
          sim::Access access{block + begin, (count - 1) * stride + pattern.run, writes,
                             std::make_shared<sim::Pattern>(pattern)};
          if (is_whole) {
            use.bytes.set();
            access = {block, kBytes, writes};
          }
          expected = model.races(index, use);
          context.access(stream, "op", std::array{access});
          stopped_in_time &= !expected;
        }
      }
    });
    ASSERT_TRUE(stopped_in_time) << "seed " << seed;
    ASSERT_EQ(report.findings.size(), expected ? 1 : 0) << "seed " << seed << '\n'
                                                        << report.to_text();
    racing += static_cast<int>(expected);
  }
  EXPECT_GT(racing, 100);
  EXPECT_LT(racing, 380);
}

// Accesses of very different sizes, which leave gaps in a block of kLargeBlock bytes.
constexpr std::uint64_t kLargeBlock = 1 << 16;

std::vector<sim::Access> scattered(std::mt19937& random, sim::Address block, int count) {
  std::vector<sim::Access> accesses(count);
  for (sim::Access& access : accesses) {
    const std::uint64_t size = random() % (std::uint64_t{2} << (random() % 10));
    access = {block + random() % (kLargeBlock - size), size, random() % 2 == 0};
  }
  return accesses;
}

bool conflicts_with_any(const sim::Access& one, const std::vector<sim::Access>& others) {
  return std::ranges::any_of(others, [&](const sim::Access& other) {
    return (one.writes || other.writes) &&
           std::max(one.begin, other.begin) <
               std::min(one.begin + one.size, other.begin + other.size);
  });
}

TEST(Races, ASearchFindsWhatTryingAllAccessesFinds) {
  std::mt19937 random(1);
  int conflicts = 0;
  for (const int count : {0, 16, 17, 300}) {
    const std::vector<sim::Access> all = scattered(random, {}, count);
    const std::vector<sim::Access> sorted = sim::sorted_for_search(all);
    for (const sim::Access& one : scattered(random, {}, 5000)) {
      const bool expected = conflicts_with_any(one, all);
      ASSERT_EQ(sim::conflict({&one, 1}, sorted), expected);
      conflicts += static_cast<int>(expected);
    }
  }
  EXPECT_GT(conflicts, 1000);
}

TEST(Races, AreFoundAmongManyUnorderedUses) {
  for (int seed = 0; seed < 50; ++seed) {
    bool has_raced = false;
    const Report report = run({.ranks = 1}, [&](Rank& rank) {
      std::mt19937 random(seed);
      sim::Context& context = rank.context();
      const sim::Address block = sim::address_of(context.allocate(0, kLargeBlock));
      // Two streams take turns, so that each one's uses grow between the other's searches.
      std::array<std::vector<sim::Access>, 2> uses;
      for (const sim::Access& access : scattered(random, block, 1000)) {
        const int own = static_cast<int>(random() % 2);
        if (conflicts_with_any(access, uses.at(1 - own))) {
          if (uses[0].size() < 200) continue;
          has_raced = true;
        }
        uses.at(own).push_back(access);
        context.access({0, 100 + own}, has_raced ? "racing" : "harmless", {&access, 1});
        if (has_raced) FAIL() << "seed " << seed;
      }
    });
    ASSERT_TRUE(has_raced) << "seed " << seed << '\n' << report.to_text();
    ASSERT_EQ(report.findings.size(), 1);
    EXPECT_EQ(report.findings[0].kind, sim::FindingKind::stream_race);
  }
}

TEST(Races, TheRootOfABroadcastWritesOnlyOutOfPlace) {
  for (const bool in_place : {true, false}) {
    const Report report = run({.ranks = 2}, [&](Rank& rank) {
      int* const in = rank.upload<int>({7});
      int* const out = in_place ? in : rank.upload<int>({0});
      int* const copy = rank.upload<int>({0});
      cudaStream_t side = nullptr;
      cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
      cudaDeviceSynchronize();
      ncclBroadcast(in, out, 1, ncclInt, 0, rank.comm(), rank.stream());
      if (rank.index() == 0) cudaMemcpyAsync(copy, out, 4, cudaMemcpyDeviceToDevice, side);
      cudaDeviceSynchronize();
    });
    ASSERT_EQ(report.findings.size(), in_place ? 0 : 1) << report.to_text();
    if (in_place) continue;
    EXPECT_EQ(report.findings[0].kind, sim::FindingKind::stream_race);
    EXPECT_EQ(report.findings[0].ranks, std::vector{0});
  }
}

// Each rank makes one call on each of its communicators, on a stream of its own.
using Orders = std::vector<std::vector<int>>;

bool finishes_one_at_a_time(Orders orders, int communicators) {
  for (int round = 0; round < communicators; ++round) {
    for (int comm = 0; comm < communicators; ++comm) {
      const auto is_ready = [&](const std::vector<int>& own) {
        return std::ranges::count(own, comm) == 0 || own.front() == comm;
      };
      if (!std::ranges::all_of(orders, is_ready)) continue;
      for (std::vector<int>& own : orders) std::erase(own, comm);
    }
  }
  return std::ranges::all_of(orders, [](const std::vector<int>& own) { return own.empty(); });
}

TEST(OrderHazards, AreFoundIfTheModelGetsStuck) {
  constexpr int kCommunicators = 5;
  int hazards = 0;
  for (int seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    Orders orders(4);
    for (std::vector<int>& own : orders) {
      for (int comm = 0; comm < kCommunicators; ++comm) {
        if (random() % 2 == 0) own.push_back(comm);
      }
      std::ranges::shuffle(own, random);
    }
    const Options options{.ranks = 4,
                          .profile = {.connects_at_first_use = false},
                          .controls = {.serial = true, .seed = random()}};
    const Report report = run(options, [&](Rank& rank) {
      const std::vector<int>& own = orders[rank.index()];
      std::array<ncclComm_t, kCommunicators> comms{};
      for (int comm = 0; comm < kCommunicators; ++comm) {
        const int color = std::ranges::count(own, comm) != 0 ? 0 : NCCL_SPLIT_NOCOLOR;
        ncclCommSplit(rank.comm(), color, 0, &comms.at(comm), nullptr);
      }
      for (const int comm : own) {
        cudaStream_t stream = nullptr;
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
        int* const x = rank.upload<int>({1});
        ncclAllReduce(x, x, 1, ncclInt, ncclSum, comms.at(comm), stream);
      }
    });
    ASSERT_TRUE(report.findings.empty()) << report.to_text();
    ASSERT_EQ(report.warnings.empty(), finishes_one_at_a_time(orders, kCommunicators))
        << "seed " << seed;
    hazards += static_cast<int>(!report.warnings.empty());
  }
  EXPECT_GT(hazards, 30);
  EXPECT_LT(hazards, 130);
}

}  // namespace
}  // namespace manyrank
