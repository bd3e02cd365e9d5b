#include <algorithm>

#include "data_mover.h"
#include "manyrank/kernels/launch.h"
#include "manyrank/sim/card.h"

namespace manyrank::fakecomm {
namespace {

using kernels::Launch;
using kernels::Move;

// The first child comes before the rank's own input, as in combine.cpp.
void add_subtree(std::vector<Move>& moves, const Tree& tree, int rank) {
  const auto own = static_cast<std::uint8_t>(rank);
  const std::vector<int>& children = tree.children[rank];
  if (children.empty()) moves.push_back({Move::Kind::start, own});
  for (const int child : children) {
    add_subtree(moves, tree, child);
    moves.push_back({child == children.front() ? Move::Kind::fold : Move::Kind::merge, own});
  }
}

void set_order(Launch& launch, const Plan& plan) {
  launch.fused = plan.fused;
  launch.chunk = plan.chunk;
  for (const Segment& segment : plan.segments)
    launch.channel_ends.at(segment.channel) = segment.end;
  launch.ring_count = std::min<int>(std::ssize(plan.rings), Launch::kMaxChannels);
  for (int ring = 0; ring < launch.ring_count; ++ring) {
    std::ranges::copy(plan.rings[ring], launch.rings[ring].begin());
  }
}

// A launch has room for only two trees, so each channel gets a launch of its own.
void launch_trees(sim::CardShare& share, const Launch& whole, const Plan& plan) {
  for (const Segment& segment : plan.segments) {
    Launch launch = whole;
    launch.count = launch.channel_ends[0] = segment.end - segment.begin;
    for (int rank = 0; rank < launch.ranks; ++rank) {
      launch.inputs[rank] += segment.begin * size_of(launch.type);
      launch.outputs[rank] += segment.begin * size_of(launch.type);
    }
    const Tree& tree = plan.trees[segment.channel % plan.trees.size()];
    std::vector<Move> moves;
    add_subtree(moves, tree, tree.root);
    launch.tree_lengths[0] = static_cast<int>(moves.size());
    std::ranges::copy(moves, launch.trees[0].begin());
    share.card.reduce(share.queue, launch);
  }
}

// A ring takes one launch, unless the blocks of a reduce-scatter lie apart.
void reduce_on_card(sim::CardShare& share, std::span<const Party> parties, const Plan& plan) {
  const Call& call = *parties.front().call;
  const auto ranks = static_cast<int>(parties.size());
  if (ranks > Launch::kMaxRanks || (plan.rings.empty() && plan.trees.empty()) ||
      plan.is_partly_fused || plan.has_relative_trees) {
    throw UnsupportedOrder("the GPU reduces at most 64 ranks, and only on plain rings and trees");
  }
  const bool averages = call.reduce_op == ReduceOp::avg && is_floating(call.type);
  Launch launch{.type = call.type,
                .op = averages ? ReduceOp::premul_sum : call.reduce_op,
                .ranks = ranks,
                .count = call.count,
                .first_receiver = call.op == Op::reduce ? call.peer : 0};
  set_order(launch, plan);
  for (int rank = 0; rank < ranks; ++rank) {
    const Party& party = parties[rank];
    launch.scales[rank] = averages ? to_element(call.type, 1.0 / ranks) : party.call->scale;
    launch.scales_at[rank] = party.scale_at();
    if (!party.call->out.empty()) launch.outputs[rank] = party.output(0).data();
  }

  const int blocks = call.op == Op::reduce_scatter ? ranks : 1;
  const auto is_flat = [](const Party& party) { return party.call->in.size() == 1; };
  launch.blocks = std::ranges::all_of(parties, is_flat) ? blocks : 1;
  for (int block = 0; block < blocks; block += launch.blocks, ++launch.first_receiver) {
    for (int rank = 0; rank < ranks; ++rank)
      launch.inputs[rank] = parties[rank].input(block).data();
    if (!plan.trees.empty()) return launch_trees(share, launch, plan);
    share.card.reduce(share.queue, launch);
  }
}

class CardMover final : public DataMover {
 public:
  explicit CardMover(sim::CardShare& share) : share_(share) {}

  void copy(std::span<const std::byte> from, std::byte* to) override {
    share_.card.copy(share_.queue, to, from.data(), from.size());
  }
  void poison(std::span<std::byte> bytes) override {
    share_.card.fill(share_.queue, bytes.data(), 0xFF, bytes.size());
  }
  std::vector<int> reduce(std::span<const Party> parties, const Plan& plan) override {
    reduce_on_card(share_, parties, plan);
    return {};
  }

 private:
  sim::CardShare& share_;
};

}  // namespace

std::unique_ptr<DataMover> DataMover::make(const sim::AddressSpace* memory) {
  if (memory == nullptr || memory->card() == nullptr) return make_host_mover();
  return std::make_unique<CardMover>(*memory->card());
}

}  // namespace manyrank::fakecomm
