#include "manyrank/fakecomm/plan.h"

#include <algorithm>

namespace manyrank::fakecomm {
namespace {

// Four of the eight steps of NCCL's 4 MiB buffer.
constexpr std::uint64_t kChunkBytes = std::uint64_t{2} << 20U;
constexpr std::uint64_t kAlignmentBytes = 16;

std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) { return (a + b - 1) / b; }

}  // namespace

// Each loop hands one chunk to each rank. The last loop shrinks its chunks to fit what is left.
Plan ring_all_reduce(kernels::DataType type, std::uint64_t count, int ranks) {
  const std::uint64_t full_chunk = kChunkBytes / size_of(type);
  const std::uint64_t alignment = kAlignmentBytes / size_of(type);
  Plan plan;
  for (std::uint64_t begin = 0; begin < count;) {
    const std::uint64_t chunk =
        std::min(full_chunk, divide_up(divide_up(count - begin, ranks), alignment) * alignment);
    for (int last = 0; last < ranks && begin < count; ++last) {
      const std::uint64_t end = std::min(begin + chunk, count);
      plan.push_back({begin, end, last});
      begin = end;
    }
  }
  return plan;
}

}  // namespace manyrank::fakecomm
