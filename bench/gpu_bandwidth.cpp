// The reduction kernel's all-reduce on the card, beside device-to-device copies of the same bytes.
// The argument is each of 8 ranks' size in MiB. It prints the kernel's seconds, then the copies'.

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "manyrank/kernels/launch.h"
#include "manyrank/sim/card.h"

namespace {

constexpr int kRanks = 8;
constexpr int kRounds = 7;
constexpr int kCallsPerRound = 10;

double median_seconds(manyrank::sim::CardShare& share, const std::function<void()>& call) {
  std::vector<double> rounds;
  for (int round = 0; round < kRounds; ++round) {
    share.card.synchronize(share.queue);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCallsPerRound; ++i) call();
    share.card.synchronize(share.queue);
    rounds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(rounds);
  return rounds[kRounds / 2] / kCallsPerRound;
}

}  // namespace

int main(int count, char** arguments) try {
  const std::size_t bytes = (count > 1 ? std::stoul(arguments[1]) : 64) << 20U;
  manyrank::sim::CardShare share(manyrank::sim::Card::get());
  manyrank::kernels::Launch launch{.type = manyrank::kernels::DataType::float32,
                                   .ranks = kRanks,
                                   .count = bytes / sizeof(float),
                                   .chunk = 524288,
                                   .ring_count = 1};
  launch.channel_ends[0] = launch.count;
  std::iota(launch.rings[0].begin(), launch.rings[0].end(), 0);
  for (int rank = 0; rank < kRanks; ++rank) {
    std::byte* const input = share.allocate(bytes);
    launch.inputs[rank] = input;
    launch.outputs[rank] = share.allocate(bytes);
    if (input == nullptr || launch.outputs[rank] == nullptr)
      throw std::runtime_error("the card is full");
    share.card.fill(share.queue, input, 0x3C + rank, bytes);
  }
  const auto copy_all = [&] {
    for (int rank = 0; rank < kRanks; ++rank) {
      share.card.copy(share.queue, launch.outputs[rank], launch.inputs[rank], bytes);
    }
  };
  std::cout << median_seconds(share, [&] { share.card.reduce(share.queue, launch); }) << " ";
  std::cout << median_seconds(share, copy_all) << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
