#pragma once

#include <cstdint>
#include <vector>

#include "manyrank/kernels/types.h"

namespace manyrank::fakecomm {

// Elements [begin, end) go once round the ring, starting after rank `last` and ending at it.
struct Segment {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  int last = 0;

  bool operator==(const Segment&) const = default;
};

// In which order the ranks' values are combined, for which elements. Rounding makes that order
// part of the result.
using Plan = std::vector<Segment>;

// The plan of NCCL's all-reduce when it is pinned to the ring algorithm, the Simple protocol and
// one channel, with the default buffer size. Its reduce and reduce-scatter need no plan: every
// element ends at the rank that gets it.
Plan ring_all_reduce(kernels::DataType type, std::uint64_t count, int ranks);

}  // namespace manyrank::fakecomm
