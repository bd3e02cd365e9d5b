#include "orders/trees.h"

#include <algorithm>
#include <bit>
#include <map>

namespace manyrank::fakecomm {
namespace {

// A chain within each node, and a binary tree over the nodes. The second tree has the same shape
// over relabelled nodes, so that the leaves of one are inside the other.
Tree make_tree(std::span<const int> nodes, bool second) {
  std::vector<std::vector<int>> chains;
  std::map<int, std::size_t> chain_of;
  Tree tree{.children = std::vector<std::vector<int>>(nodes.size())};
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    const auto [entry, is_new] = chain_of.try_emplace(nodes[rank], chains.size());
    if (is_new) chains.emplace_back();
    std::vector<int>& chain = chains[entry->second];
    if (!is_new) tree.children[chain.back()].push_back(rank);
    chain.push_back(rank);
  }

  const std::size_t count = chains.size();
  const auto chain = [&](std::size_t label) -> const std::vector<int>& {
    if (!second) return chains[label];
    return chains[count % 2 == 0 ? count - 1 - label : (label + 1) % count];
  };
  // A node's first child hangs on its second GPU, and its second child on its first.
  const auto attach = [&](std::size_t parent, std::size_t gpu, std::size_t child) {
    tree.children[chain(parent)[std::min(gpu, chain(parent).size() - 1)]].push_back(
        chain(child)[0]);
  };
  tree.root = chain(0)[0];
  if (count > 1) attach(0, 0, std::bit_floor(count - 1));
  for (std::size_t label = 2; label < count; label += 2) {
    std::size_t reach = (std::size_t{1} << std::countr_zero(label)) / 2;
    attach(label, 1, label - reach);
    while (label + reach >= count && reach > 0) reach /= 2;
    if (reach > 0) attach(label, 0, label + reach);
  }
  return tree;
}

}  // namespace

std::vector<Tree> make_trees(std::span<const int> nodes, int channels) {
  std::vector<Tree> trees((channels + 1) / 2, make_tree(nodes, false));
  trees.resize(std::max(channels, 2), make_tree(nodes, true));
  return trees;
}

// A binomial tree: node d has the children d + 2^k, for each 2^k below its lowest set bit. NCCL
// works on as many subtrees at once as its buffers hold, each of `span` nodes. It finishes those
// from their far ends, then joins them from near to far, and adds each nearest child last.
Tree make_pat_tree(int ranks, std::uint64_t part_bytes, std::uint64_t chunk_bytes) {
  constexpr std::uint64_t kSteps = 8;
  const auto size = static_cast<unsigned>(ranks);
  const std::uint64_t room =
      kSteps * std::bit_floor(std::max<std::uint64_t>(1, chunk_bytes / part_bytes));
  const std::uint64_t span =
      std::bit_ceil(size) / std::min<std::uint64_t>(room, std::bit_ceil(size / 2));

  std::vector<unsigned> offsets;
  for (unsigned offset = span / 2; offset > 1; offset /= 2) offsets.push_back(offset);
  for (unsigned offset = span; offset < size; offset *= 2) offsets.push_back(offset);
  offsets.push_back(1);
  Tree tree{.children = std::vector<std::vector<int>>(size)};
  for (unsigned node = 0; node < size; ++node) {
    for (const unsigned offset : offsets) {
      if (node % (2 * offset) == 0 && node + offset < size) {
        tree.children[node].push_back(static_cast<int>(node + offset));
      }
    }
  }
  return tree;
}

}  // namespace manyrank::fakecomm
