#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "manyrank/sim/os.h"

namespace manyrank::fakecomm {

// Calls `work`, which must not throw, for each index below `count`. If they move enough `bytes` in
// all, threads share them: the ranks are waiting, so the cores are free. There is no pool, since
// the host forks.
template <typename Work>
void in_parallel(std::size_t count, std::size_t bytes, const Work& work) {
  constexpr std::size_t kBytesPerThread = std::size_t{2} << 20U;
  constexpr std::size_t kMostThreads = 8;  // by then, memory is the limit
  constexpr std::size_t kRunsPerThread = 16;
  std::size_t threads = std::min({count, bytes / kBytesPerThread, kMostThreads});
  threads = threads > 1 ? std::min(threads, sim::os::usable_cores()) : 1;
  const std::size_t run = std::max<std::size_t>(count / threads / kRunsPerThread, 1);
  std::atomic<std::size_t> next = 0;
  const auto serve = [&] {
    for (std::size_t first = 0; (first = next.fetch_add(run)) < count;) {
      for (std::size_t index = first; index < std::min(first + run, count); ++index) work(index);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(serve);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer will do
  }
  serve();
}

}  // namespace manyrank::fakecomm
