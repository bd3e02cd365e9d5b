#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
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

  bool operator==(const Tree&) const = default;
};

// In which order the ranks' values are combined, for which elements. Rounding makes that order
// part of the result. Channels take the rings, or the trees, in turn; with neither, it is exact.
struct Plan {
  std::vector<Segment> segments;
  std::vector<std::vector<int>> rings;  // ranks in sending order
  std::vector<Tree> trees;
  bool fused = true;        // see kernels::Variant
  std::uint64_t chunk = 0;  // of a ring all-reduce; see kernels::chunk_at
  // In place of `fused`: only some elements are, by their place in a segment, as under LL128.
  bool is_partly_fused = false;
  // The trees' nodes are no ranks, but distances: node d is d ranks before the one that gets the
  // result. That is PAT's order.
  bool has_relative_trees = false;

  [[nodiscard]] int position_of(int rank, int channel) const;
  bool operator==(const Plan&) const = default;
};

// `nodes` has the node of each rank, and `sequence` counts the communicator's collectives.
Plan make_plan(const Profile& profile, const Call& call, std::span<const int> nodes,
               std::uint64_t sequence = 0);

// A plan, and what it rests on.
struct PlannedCall {
  Plan plan;
  Algorithm algorithm{};
  Protocol protocol{};
  std::string obstacle;  // why this is not the order that the profile or its log asks for, if so
  std::set<std::string> assumptions;  // what the log left open
};

// The same for the collectives that one group has for a communicator, which NCCL spreads over the
// channels together. `job_ranks` has each member's rank in the job, by which a log's communicators
// are told apart.
std::vector<PlannedCall> plan_group(const Profile& profile, std::span<const Call> calls,
                                    std::span<const int> nodes, std::span<const int> job_ranks,
                                    std::uint64_t sequence = 0);

}  // namespace manyrank::fakecomm
