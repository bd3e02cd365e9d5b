// The expected sizes follow the constants of PyTorch's CUDA caching allocator.

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "manyrank/sim/device_memory.h"

namespace manyrank::sim {
namespace {

constexpr std::int64_t kMiB = 1 << 20;
constexpr std::int64_t kGiB = 1 << 30;

class CachedDevice {
 public:
  explicit CachedDevice(std::uint64_t capacity, std::string_view settings = "")
      : memory(
            std::make_shared<Heap>(os::Mapping::up_to(os::shared_memory(64 * kGiB), 64 * kGiB), 0),
            {.device_memory = capacity}, ledger_) {
    settings_.change(settings);
  }

  std::byte* allocate(std::size_t size, std::int64_t stream = 0, std::uint64_t graph_pool = 0) {
    std::byte* const block = memory.reserve(0, size);
    try {
      memory.charge(block, {{0, stream}, size, settings_, graph_pool}, host);
    } catch (const OutOfMemory&) {
      free(block);
      throw;
    }
    return block;
  }
  void free(std::byte* block) { memory.release(memory.retire(block)); }
  std::int64_t allocated() { return memory.stats(0).bytes.current; }
  std::int64_t reserved() { return memory.stats(0).reserved_bytes.current; }

 private:
  std::array<std::atomic<std::int64_t>, 1> ledger_{};
  AllocatorSettings settings_;

 public:
  DeviceMemory memory;
  Event host;
};

TEST(CachingAllocator, RoundsBlocksAndSegments) {
  const std::array<std::array<std::int64_t, 3>, 6> cases{{
      {1, 512, 2 * kMiB},
      {kMiB, kMiB, 2 * kMiB},
      {kMiB + 1, kMiB + 512, 20 * kMiB},
      {10 * kMiB, 10 * kMiB, 10 * kMiB},
      {10 * kMiB + 1, 10 * kMiB + 512, 12 * kMiB},
      {11 * kMiB, 12 * kMiB, 12 * kMiB},  // a rest of 1 MiB is not split off
  }};
  for (const auto& [size, allocated, reserved] : cases) {
    CachedDevice device(kGiB);
    device.allocate(size);
    EXPECT_EQ(device.allocated(), allocated) << size;
    EXPECT_EQ(device.reserved(), reserved) << size;
  }
}

TEST(CachingAllocator, ReusesABlockOnlyInItsPool) {
  CachedDevice device(kGiB);
  device.free(device.allocate(40 * kMiB));
  device.allocate(16 * kMiB);
  EXPECT_EQ(device.reserved(), 40 * kMiB);
  device.allocate(16 * kMiB, /*stream=*/1);
  device.allocate(16 * kMiB, 0, /*graph_pool=*/1);
  device.allocate(100);
  EXPECT_EQ(device.reserved(), (40 + 16 + 16 + 2) * kMiB);
}

TEST(CachingAllocator, EmptiesItsCacheBeforeItFails) {
  CachedDevice device(kGiB);
  device.free(device.allocate(600 * kMiB));
  device.allocate(700 * kMiB);
  EXPECT_EQ(device.reserved(), 700 * kMiB);
  EXPECT_EQ(device.memory.stats(0).retries, 1);
  EXPECT_EQ(device.memory.uses().at(0).peak_needed, 700 * kMiB);
}

TEST(CachingAllocator, FailsByFragmentationUnlessASettingPreventsIt) {
  const auto run = [](std::string_view settings) {
    CachedDevice device(kGiB, settings);
    device.free(device.allocate(600 * kMiB));
    device.allocate(20 * kMiB);
    device.allocate(700 * kMiB);
    return device.reserved();
  };
  EXPECT_THROW(run(""), OutOfMemory);
  EXPECT_EQ(run("max_split_size_mb:512"), 720 * kMiB);
  EXPECT_EQ(run("expandable_segments:True"), 720 * kMiB);
}

TEST(CachingAllocator, RoundsToDivisionsOfAPowerOfTwo) {
  CachedDevice device(kGiB, "pinned_num_register_threads:8, roundup_power2_divisions:4");
  device.allocate(65 * kMiB);
  EXPECT_EQ(device.allocated(), 80 * kMiB);
  EXPECT_THROW(AllocatorSettings().change("expandable_segments:true"), std::invalid_argument);
}

TEST(CachingAllocator, KeepsABlockUntilTheCpuHasWaitedForItsOtherStream) {
  CachedDevice device(kGiB);
  Event busy;
  busy.include({0, 1}, {}, Step{7});
  device.memory.discharge(device.allocate(30 * kMiB), busy, false);
  device.allocate(30 * kMiB);
  EXPECT_EQ(device.reserved(), 60 * kMiB);
  device.host = busy;
  device.allocate(30 * kMiB);
  EXPECT_EQ(device.reserved(), 60 * kMiB);
}

TEST(CachingAllocator, KeepsTheSegmentsOfAGraphUntilItsPoolEnds) {
  CachedDevice device(kGiB);
  device.free(device.allocate(30 * kMiB, 0, /*graph_pool=*/1));
  device.memory.empty_cache();
  EXPECT_EQ(device.reserved(), 30 * kMiB);
  device.memory.end_graph_pool(1);
  device.memory.empty_cache();
  EXPECT_EQ(device.reserved(), 0);
}

TEST(CachingAllocator, LeavesATinyDeviceAllOfItsBytes) {
  CachedDevice device(4 * kMiB);
  device.allocate(512);
  device.allocate(4 * kMiB - 512);
  EXPECT_THROW(device.allocate(1), OutOfMemory);
}

TEST(CachingAllocator, NeverOverlapsBlocksAndGivesAllBack) {
  for (const char* settings : {"", "expandable_segments:True", "max_split_size_mb:21"}) {
    CachedDevice device(2 * kGiB, settings);
    std::mt19937 random(1);  // NOLINT(cert-msc*, bugprone-random-generator-seed)
    std::map<std::uint64_t, std::byte*> live;
    for (int round = 0; round < 4000; ++round) {
      if (round % 97 == 0) device.memory.empty_cache();
      if (live.size() > 30) {
        const auto chosen = std::next(live.begin(), static_cast<int>(random() % live.size()));
        device.free(live.extract(chosen).mapped());
      }
      std::byte* const block =
          device.allocate(1 + random() % (std::uint64_t{1} << (10 + random() % 17)), random() % 2);
      ASSERT_TRUE(live.emplace(device.memory.charge_of(block).address, block).second);
      std::uint64_t end = 0;
      for (const auto& [address, other] : live) {
        ASSERT_GE(address, end);
        end = address + device.memory.charge_of(other).bytes;
      }
      ASSERT_GE(device.reserved(), device.allocated());
    }
    for (const auto& [address, block] : live) device.free(block);
    device.memory.empty_cache();
    EXPECT_EQ(device.reserved(), 0) << settings;
  }
}

}  // namespace
}  // namespace manyrank::sim
