#include "orders/segments.h"

#include "manyrank/kernels/ring.h"
#include "orders/algorithms.h"
#include "orders/trees.h"

namespace manyrank::fakecomm {
namespace {

using std::uint64_t;

// A buffer has eight steps.
uint64_t step_bytes(const Tuning& tuning, Protocol protocol) {
  return tuning.buffer_bytes.at(static_cast<std::size_t>(protocol)) / 8;
}

// What one rank gets in each loop of a ring all-reduce.
uint64_t ring_chunk_bytes(const Tuning& tuning, Protocol protocol) {
  const uint64_t step = step_bytes(tuning, protocol);
  if (protocol == Protocol::simple) return step * 4 / 512 * 512;
  if (protocol == Protocol::ll) return step / 2 / 16 * 16;  // half of a line is flags
  return step / 16 * 15 / 1920 * 1920;
}

uint64_t pat_chunk_bytes(const Tuning& tuning, uint64_t part_bytes) {
  uint64_t chunk = step_bytes(tuning, Protocol::simple);
  while (chunk * 16 > part_bytes * tuning.ranks && chunk > 65536) chunk /= 2;
  return chunk / 512 * 512;
}

void add_ring_loops(Plan& plan, Segment part, uint64_t width, int ranks) {
  for (uint64_t begin = part.begin; begin < part.end; begin = plan.segments.back().end) {
    const kernels::Chunk chunk =
        kernels::chunk_at(begin - part.begin, part.end - part.begin, width, plan.chunk, ranks);
    plan.segments.push_back({begin, part.begin + chunk.end, chunk.last, part.channel});
  }
}

}  // namespace

PlannedCall plan_for_cut(const Call& call, const Cut& cut, const Tuning& tuning) {
  const auto [algorithm, protocol] = cut.method;
  PlannedCall planned{.algorithm = algorithm, .protocol = protocol};
  Plan& plan = planned.plan;
  if (!has_known_order(algorithm)) planned.obstacle = why_rounded_once(algorithm);
  if (cut.counts.empty()) plan.segments = {{0, call.count}};

  const Fusion fusion = fusion_of(call.type, protocol, tuning.architecture);
  plan.fused = fusion == Fusion::all && algorithm != Algorithm::pat;
  plan.is_partly_fused = fusion == Fusion::part && is_scaled(call);
  const uint64_t width = size_of(call.type);
  Segment part{.channel = cut.first_channel - 1};
  for (const uint64_t count : cut.counts) {
    part = {part.end, part.end + count, 0, part.channel + 1};
    if (call.op == Op::all_reduce && algorithm == Algorithm::ring) {
      plan.chunk = ring_chunk_bytes(tuning, protocol) / width;
      add_ring_loops(plan, part, width, tuning.ranks);
    } else {
      plan.segments.push_back(part);
    }
    if (algorithm == Algorithm::pat) {
      plan.has_relative_trees = true;
      plan.trees.resize(part.channel + 1, make_pat_tree(tuning.ranks, count * width,
                                                        pat_chunk_bytes(tuning, count * width)));
    }
  }
  return planned;
}

}  // namespace manyrank::fakecomm
