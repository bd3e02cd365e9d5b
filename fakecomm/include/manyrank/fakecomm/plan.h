#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manyrank/fakecomm/call.h"
#include "manyrank/fakecomm/profile.h"

namespace manyrank::fakecomm {

// Elements [begin, end) of a block. On a ring they go round once, starting after position `last`
// and ending at it. Only an all-reduce sets `last`: other reductions end at the rank that gets
// them.
struct Segment {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  int last = 0;
  int channel = 0;

  bool operator==(const Segment&) const = default;
};

// Each rank combines its own value with its children's results, in order.
struct Tree {
  int root = 0;
  std::vector<std::vector<int>> children;
};

// In which order the ranks' values are combined, for which elements. Rounding makes that order
// part of the result. Channels take the rings, or the trees, in turn; with neither, it is exact.
struct Plan {
  std::vector<Segment> segments;
  std::vector<std::vector<int>> rings;  // ranks in sending order
  std::vector<Tree> trees;
  bool fused = true;        // see kernels::Variant
  std::uint64_t chunk = 0;  // of a ring all-reduce; see kernels::chunk_at

  [[nodiscard]] int position_of(int rank, int channel) const;
};

// `nodes` has the node of each rank, and `sequence` counts the communicator's collectives.
Plan make_plan(const Profile& profile, const Call& call, std::span<const int> nodes,
               std::uint64_t sequence = 0);

}  // namespace manyrank::fakecomm
