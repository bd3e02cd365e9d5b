// NCCL's orders, for a collective that is launched alone.

#include "manyrank/fakecomm/plan.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <random>

#include "manyrank/kernels/ring.h"

namespace manyrank::fakecomm {
namespace {

using std::uint64_t;

uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
uint64_t round_up(uint64_t a, uint64_t multiple) { return divide_up(a, multiple) * multiple; }

// What one rank gets in each loop of a ring all-reduce. A buffer has eight steps.
uint64_t chunk_bytes(const Profile& profile, Protocol protocol) {
  const uint64_t step = profile.buffer_bytes.at(static_cast<std::size_t>(protocol)) / 8;
  if (protocol == Protocol::simple) return step * 4 / 512 * 512;
  if (protocol == Protocol::ll) return step / 2 / 16 * 16;  // half of a line is flags
  return step / 16 * 15 / 1920 * 1920;
}

// How many elements each channel gets. The cut falls on whole cells of equal traffic.
std::vector<uint64_t> cut_into_channels(const Profile& profile, const Call& call, uint64_t ranks,
                                        Algorithm algorithm, Protocol protocol) {
  const auto channels = static_cast<uint64_t>(profile.channels);
  const uint64_t bytes = call.count * size_of(call.type);
  if (channels == 1 || bytes == 0) return {call.count};

  uint64_t worth_a_channel = protocol == Protocol::simple ? 512 * 64 : 640 * 8;
  if (protocol == Protocol::ll)
    worth_a_channel = 512 * 8 * (algorithm == Algorithm::ring ? ranks : 1);
  const uint64_t total = bytes * (call.op == Op::reduce_scatter ? ranks : 1);
  const uint64_t wanted = std::clamp<uint64_t>(total / worth_a_channel, 1, channels);

  uint64_t weight = call.op == Op::all_reduce ? 2 : 1;
  if (call.op == Op::reduce_scatter) weight = ranks;
  if (protocol == Protocol::ll) weight *= 4;
  const bool is_newer = profile.version >= 22900;
  const uint64_t least = is_newer ? 32768 : 16384;
  const uint64_t share = std::max(least, bytes * weight) / wanted;
  const uint64_t quota = is_newer ? round_up(share, 16) : std::max(least, share);

  const uint64_t cell = round_up(divide_up(least, weight), kernels::kPackBytes);
  const uint64_t cells = divide_up(bytes, cell);
  const uint64_t first = std::min(cells, divide_up(quota, cell * weight));
  const uint64_t middle =
      divide_up(cells, first) > channels ? (cells - first) / (channels - 1) : first;

  std::vector<uint64_t> counts;
  for (uint64_t left = call.count; left > 0; left -= counts.back()) {
    const uint64_t part = (counts.empty() ? first : middle) * cell / size_of(call.type);
    counts.push_back(counts.size() + 1 == channels ? left : std::min(left, part));
  }
  return counts;
}

void add_ring_loops(Plan& plan, Segment part, uint64_t width, int ranks) {
  for (uint64_t begin = part.begin; begin < part.end; begin = plan.segments.back().end) {
    const kernels::Chunk chunk =
        kernels::chunk_at(begin - part.begin, part.end - part.begin, width, plan.chunk, ranks);
    plan.segments.push_back({begin, part.begin + chunk.end, chunk.last, part.channel});
  }
}

std::vector<std::vector<int>> make_rings(const Profile& profile, int ranks, uint64_t sequence) {
  std::vector<int> ring(ranks);
  std::iota(ring.begin(), ring.end(), 0);
  if (profile.order == Order::shuffled) {
    // Not std::shuffle, whose draws differ between standard libraries.
    std::seed_seq seeds{profile.seed, profile.seed >> 32U, sequence};
    std::mt19937_64 random(seeds);
    for (int i = ranks - 1; i > 0; --i) std::swap(ring[i], ring[random() % (i + 1)]);
    return {ring};
  }
  if (profile.rings.empty() || std::ssize(profile.rings.front()) != ranks) return {ring};
  std::vector<std::vector<int>> rings = profile.rings;
  for (std::vector<int>& given : rings) std::ranges::rotate(given, std::ranges::find(given, 0));
  return rings;
}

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

int Plan::position_of(int rank, int channel) const {
  if (rings.empty()) return 0;
  const std::vector<int>& ring = rings[channel % rings.size()];
  return static_cast<int>(std::ranges::find(ring, rank) - ring.begin());
}

Plan make_plan(const Profile& profile, const Call& call, std::span<const int> nodes,
               uint64_t sequence) {
  const auto ranks = static_cast<int>(nodes.size());
  Plan plan;
  if (ranks == 1) return {.segments = {{0, call.count}}, .rings = {{0}}};
  if (profile.order == Order::exact) return {.segments = {{0, call.count}}};

  const bool as_nccl = profile.order == Order::nccl;
  const Algorithm algorithm = as_nccl ? profile.algorithm_for(call.op) : Algorithm::ring;
  const Protocol protocol = as_nccl ? profile.protocol_for(call.op) : Protocol::simple;
  plan.fused = protocol != Protocol::ll128 &&
               !(profile.architecture == 80 && call.type == DataType::bfloat16);
  if (algorithm == Algorithm::tree) {
    plan.trees = {make_tree(nodes, false), make_tree(nodes, true)};
  } else {
    plan.rings = make_rings(profile, ranks, sequence);
  }

  Segment part{.channel = -1};
  for (const uint64_t count : cut_into_channels(profile, call, ranks, algorithm, protocol)) {
    part = {part.end, part.end + count, 0, part.channel + 1};
    if (call.op == Op::all_reduce && algorithm == Algorithm::ring) {
      plan.chunk = chunk_bytes(profile, protocol) / size_of(call.type);
      add_ring_loops(plan, part, size_of(call.type), ranks);
    } else {
      plan.segments.push_back(part);
    }
  }
  return plan;
}

}  // namespace manyrank::fakecomm
