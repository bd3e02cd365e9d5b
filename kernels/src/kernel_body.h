#pragma once

// What one thread of the reduction kernel does: it reads one pack of each input, and writes one of
// each output. A pack is 16 bytes, so it never straddles two chunks.

#include "arithmetic.h"
#include "manyrank/kernels/launch.h"
#include "manyrank/kernels/ring.h"

#ifdef __CUDA_ARCH__
#define MANYRANK_UNROLL _Pragma("unroll")
#else
#define MANYRANK_UNROLL
#endif

namespace manyrank::kernels {

inline constexpr int kThreadsPerGroup = 256;  // CUDA's block; a block here is a rank's elements

template <typename A>
class PackFold {
 public:
  using Bits = typename A::Bits;
  static constexpr int kLanes = kPackBytes / sizeof(Bits);

  // How many groups of threads cover one block.
  static std::uint64_t groups(const Launch& launch) {
    return (launch.count + kLanes * kThreadsPerGroup - 1) / (kLanes * kThreadsPerGroup);
  }

  MANYRANK_HOST_DEVICE static void run(const Launch& launch, std::uint64_t thread, int block) {
    if (thread * kLanes < launch.count) PackFold(launch, thread * kLanes, block).run();
  }

 private:
  struct alignas(kPackBytes) Pack {
    std::array<Bits, kLanes> lanes;
  };
  // A type that compilers move with one instruction.
  struct alignas(kPackBytes) Words {
    std::uint32_t a, b, c, d;
  };

  MANYRANK_HOST_DEVICE PackFold(const Launch& launch, std::uint64_t index, int block)
      : launch_(launch),
        index_(index),
        block_(block),
        lanes_(launch.count - index < kLanes ? static_cast<int>(launch.count - index) : kLanes) {
    while (index >= launch.channel_ends[channel_]) ++channel_;
    if (launch.ring_count == 0) return;
    const std::uint64_t begin = channel_ == 0 ? 0 : launch.channel_ends[channel_ - 1];
    const std::uint64_t count = launch.channel_ends[channel_] - begin;
    channel_ %= launch.ring_count;
    if (launch.chunk != 0) {
      last_ = chunk_at(index - begin, count, sizeof(Bits), launch.chunk, launch.ranks).last;
    } else {
      while (launch.rings[channel_][last_] != launch.first_receiver + block) ++last_;
    }
  }

  MANYRANK_HOST_DEVICE void run() const {
    const int length = launch_.ring_count != 0 ? launch_.ranks : launch_.tree_lengths[channel_ % 2];
    // Only a tree goes below the top of the stack.
    std::array<Pack, Launch::kMaxDepth> below;
    int depth = 0;
    Pack top{};
    // Each input is asked for one move ahead, so that two loads are under way.
    Move next = move_at(0);
    Pack ahead = load(next.rank);
    for (int i = 0; i < length; ++i) {
      const Move move = next;
      Pack input = ahead;
      if (i + 1 < length) {
        next = move_at(i + 1);
        if (next.kind != Move::Kind::merge) ahead = load(next.rank);
      }
      if (move.kind == Move::Kind::start) {
        if (i != 0) below[depth++] = top;
        top = launch_.op == ReduceOp::premul_sum ? scaled(input, move.rank) : input;
        continue;
      }
      ReduceOp op = launch_.op;
      if (move.kind == Move::Kind::merge) {
        input = below[--depth];
        if (op == ReduceOp::premul_sum) op = ReduceOp::sum;  // both sides are scaled already
      }
      top = combined(op, input, move.rank, top);
    }
    if constexpr (std::is_integral_v<typename A::Value>) {
      if (launch_.op == ReduceOp::avg) {
        top = each([&](int lane) { return A::divide(A::load(top.lanes[lane]), launch_.ranks); });
      }
    }
    if (!launch_.writes_all()) return store(top, launch_.first_receiver + block_);
    for (int rank = 0; rank < launch_.ranks; ++rank) store(top, rank);
  }

  [[nodiscard]] MANYRANK_HOST_DEVICE Move move_at(int i) const {
    if (launch_.ring_count == 0) return launch_.trees[channel_ % 2][i];
    const int position = last_ + 1 + i;
    return {
        i == 0 ? Move::Kind::start : Move::Kind::fold,
        launch_.rings[channel_][position < launch_.ranks ? position : position - launch_.ranks]};
  }

  template <typename Compute>
  MANYRANK_HOST_DEVICE static Pack each(const Compute& compute) {
    Pack pack;
    MANYRANK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = A::store(compute(lane));
    return pack;
  }

  [[nodiscard]] MANYRANK_HOST_DEVICE typename A::Value scale_of(int rank) const {
    const auto* const at = reinterpret_cast<const Bits*>(launch_.scales_at[rank]);
    return A::load(at != nullptr ? *at : static_cast<Bits>(launch_.scales[rank]));
  }

  [[nodiscard]] MANYRANK_HOST_DEVICE Pack scaled(const Pack& input, int rank) const {
    const auto scale = scale_of(rank);
    return each([&](int lane) { return A::mul(A::load(input.lanes[lane]), scale); });
  }

  // The op is chosen outside the loop over lanes.
  [[nodiscard]] MANYRANK_HOST_DEVICE Pack combined(ReduceOp op, const Pack& input, int rank,
                                                   const Pack& so_far) const {
    const auto by = [&](ReduceOp known, typename A::Value scale = {}) {
      return each([&](int lane) {
        return hop<A>(known, launch_.fused, A::load(input.lanes[lane]), scale,
                      A::load(so_far.lanes[lane]));
      });
    };
    switch (op) {
      case ReduceOp::prod:
        return by(ReduceOp::prod);
      case ReduceOp::max:
        return by(ReduceOp::max);
      case ReduceOp::min:
        return by(ReduceOp::min);
      case ReduceOp::premul_sum:
        return by(ReduceOp::premul_sum, scale_of(rank));
      default:
        return by(ReduceOp::sum);
    }
  }

  // A tail, or a buffer that is not aligned, is reached one element at a time.
  [[nodiscard]] MANYRANK_HOST_DEVICE bool is_whole(const void* at) const {
    return lanes_ == kLanes && reinterpret_cast<std::uintptr_t>(at) % kPackBytes == 0;
  }

  [[nodiscard]] MANYRANK_HOST_DEVICE Pack load(int rank) const {
    const std::byte* const at =
        launch_.inputs[rank] + (block_ * launch_.count + index_) * sizeof(Bits);
    if (is_whole(at)) return same_bits<Pack>(*reinterpret_cast<const Words*>(at));
    Pack pack{};
    MANYRANK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < lanes_) pack.lanes[lane] = reinterpret_cast<const Bits*>(at)[lane];
    }
    return pack;
  }

  MANYRANK_HOST_DEVICE void store(const Pack& pack, int rank) const {
    std::byte* const at = launch_.outputs[rank] + index_ * sizeof(Bits);
    if (is_whole(at)) {
      *reinterpret_cast<Words*>(at) = same_bits<Words>(pack);
      return;
    }
    MANYRANK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < lanes_) reinterpret_cast<Bits*>(at)[lane] = pack.lanes[lane];
    }
  }

  const Launch& launch_;
  std::uint64_t index_;
  int block_;
  int lanes_;
  int channel_ = 0;  // on a ring, the number of that ring
  int last_ = 0;     // see Chunk
};

}  // namespace manyrank::kernels
