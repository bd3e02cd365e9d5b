#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manyrank/fakecomm/plan.h"

namespace manyrank::fakecomm {

// For an all-reduce with no log. The first half of the channels takes NCCL's first tree, and the
// rest its second. `nodes` has the node of each rank.
std::vector<Tree> make_trees(std::span<const int> nodes, int channels);

// For one channel's part of a reduce-scatter; see Plan::has_relative_trees.
Tree make_pat_tree(int ranks, std::uint64_t part_bytes, std::uint64_t chunk_bytes);

}  // namespace manyrank::fakecomm
