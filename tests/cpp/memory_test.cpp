#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <random>

#include "manyrank/gtest.h"
#include "manyrank/sim/local_job.h"

namespace manyrank::sim {
namespace {

void run_clean(const Topology& topology, const RankBody& body) {
  const Report report = run_in_test({.ranks = 1, .poison = topology.poison},
                                    [&](Rank& rank) { body(rank.context(), 0); });
  EXPECT_TRUE(report.findings.empty()) << report.to_text();
}

TEST(Heap, BlocksNeverOverlapAndFreeSpaceMergesAgain) {
  constexpr std::size_t kSize = std::size_t{4} << 20U;
  Heap heap(os::Mapping({}, kSize), 0);
  std::mt19937 random(1);
  std::vector<std::span<std::byte>> live;
  for (int step = 0; step < 5000; ++step) {
    const std::size_t size = Heap::kGranule * (1 + random() % 64);
    std::byte* const block = random() % 5 < 3 ? heap.allocate(size) : nullptr;
    if (block != nullptr) {
      ASSERT_TRUE(heap.contains(block, size));
      for (const auto other : live) {
        ASSERT_TRUE(block + size <= other.data() || other.data() + other.size() <= block);
      }
      live.emplace_back(block, size);
    } else if (!live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      heap.free(live.back().data(), live.back().size());
      live.pop_back();
    }
  }
  for (const auto block : live) heap.free(block.data(), block.size());
  EXPECT_EQ(heap.allocate(kSize), heap.base());
}

// A page that has gone back to the system reads as zero.
TEST(Heap, KeepsThePagesOfTheLatestLargeBlocksAndNeverDropsALiveOne) {
  constexpr std::size_t kSize = Heap::kMostKeptBytes / 2;
  constexpr std::byte kMark{7};
  Heap heap(os::Mapping({}, 8 * kSize), 0);
  std::vector<std::byte*> blocks(5);
  for (std::byte*& block : blocks) *(block = heap.allocate(kSize)) = kMark;

  heap.free(blocks[0], kSize);
  ASSERT_EQ(heap.allocate(kSize / 2), blocks[0]);
  blocks[0][kSize / 2] = kMark;
  for (const int index : {1, 2, 3}) heap.free(blocks[index], kSize);
  EXPECT_EQ(*blocks[0], kMark);
  EXPECT_EQ(blocks[0][kSize / 2], std::byte{});
  EXPECT_EQ(*blocks[1], std::byte{});
  EXPECT_EQ(*blocks[2], kMark);
  EXPECT_EQ(*blocks[3], kMark);

  heap.trim();
  EXPECT_EQ(*blocks[3], std::byte{});
  EXPECT_EQ(*blocks[4], kMark);
}

TEST(DeviceMemory, CountsRoundedBytesAndKeepsThePeak) {
  run_clean({}, [](Context& context, int /*rank*/) {
    std::byte* const first = context.allocate(0, 1000);
    context.allocate(0, 1);
    context.free(first);
    const MemoryStats stats = context.with_memory([](DeviceMemory& m) { return m.stats(0); });
    EXPECT_EQ(stats.bytes.current, 512);
    EXPECT_EQ(stats.bytes.peak, 1536);
    EXPECT_EQ(stats.requested_bytes.added, 1001);
    EXPECT_EQ(stats.blocks.removed, 1);
  });
}

TEST(DeviceMemory, TheCapCountsEveryContextOnTheDevice) {
  const auto heap = std::make_shared<Heap>(os::Mapping({}, 1U << 20U), 0);
  const Topology topology{.devices_per_node = 2, .device_memory = 4096};
  std::vector<std::atomic<std::int64_t>> ledger(2);
  DeviceMemory mine(heap, topology, ledger);
  std::byte* const block = mine.reserve(0, 2048);
  {
    DeviceMemory other(heap, topology, ledger);
    other.charge(other.reserve(0, 3000), 0);
    EXPECT_THROW(mine.charge(block, 0), OutOfMemory);
    EXPECT_EQ(mine.available(1), 4096);
  }
  mine.charge(block, 0);
  EXPECT_EQ(mine.available(0), 2048);
  EXPECT_EQ(mine.device_of(block + 2047), 0);
  EXPECT_EQ(mine.device_of(block + 2048), -1);
}

TEST(DeviceMemory, FreshMemoryIsPoisonedUnlessSwitchedOff) {
  for (const bool poison : {true, false}) {
    run_clean({.poison = poison}, [&](Context& context, int /*rank*/) {
      const std::span block(context.allocate(0, 100), 100);
      EXPECT_EQ(std::ranges::count(block, std::byte{0xFF}), poison ? 100 : 0);
    });
  }
}

TEST(DeviceMemory, AHugeBlockIsPoisonedAtItsEndsAndStaysOutOfMemory) {
  run_clean({}, [](Context& context, int /*rank*/) {
    constexpr std::size_t kSize = std::size_t{40} << 30U;
    std::byte* const block = context.allocate(0, kSize);
    EXPECT_EQ(block[0], std::byte{0xFF});
    EXPECT_EQ(block[kSize - 1], std::byte{0xFF});
    std::vector<unsigned char> pages(kSize / 4096);
    ASSERT_EQ(mincore(block, kSize, pages.data()), 0);
    EXPECT_LT(std::ranges::count(pages, 1), 4096);
  });
}

}  // namespace
}  // namespace manyrank::sim
