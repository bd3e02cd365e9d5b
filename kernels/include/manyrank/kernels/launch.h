#pragma once

// A whole reduction as the argument of one CUDA kernel.

#include <array>
#include <cstddef>
#include <cstdint>

#include "manyrank/kernels/types.h"

namespace manyrank::kernels {

// One move of a fold. Its value so far lies on top of a stack.
struct Move {
  enum class Kind : std::uint8_t {
    start,  // pushes the rank's input
    fold,   // combines the rank's input into the top
    merge,  // combines the two on top
  };
  Kind kind{};
  std::uint8_t rank = 0;
};

// It is passed by value, so no table has to outlive the launch. Pointers are to device memory.
struct Launch {
  static constexpr int kMaxRanks = 64;
  static constexpr int kMaxChannels = 64;
  static constexpr int kMaxDepth = 8;
  static constexpr int kMaxTreeMoves = 2 * kMaxRanks;

  DataType type{};
  ReduceOp op{};  // avg is for integers; a floating-point one comes as premul_sum
  bool fused = true;
  int ranks = 0;
  std::uint64_t count = 0;  // of one block

  // Each input has `blocks` blocks in a row. With a `chunk`, this is a ring all-reduce, and with
  // trees a tree all-reduce: every output gets the result. Otherwise, block b ends at the rank
  // `first_receiver + b`, and only its output is written.
  int blocks = 1;
  int first_receiver = 0;
  std::uint64_t chunk = 0;
  std::array<const std::byte*, kMaxRanks> inputs{};
  std::array<std::byte*, kMaxRanks> outputs{};
  std::array<ElementBits, kMaxRanks> scales{};
  std::array<const std::byte*, kMaxRanks> scales_at{};  // where not null, in place of `scales`

  // Channels take the rings, or the two trees, in turn.
  std::array<std::uint64_t, kMaxChannels> channel_ends{};
  int ring_count = 0;
  std::array<std::array<std::uint8_t, kMaxRanks>, kMaxChannels> rings{};
  std::array<int, 2> tree_lengths{};
  std::array<std::array<Move, kMaxTreeMoves>, 2> trees{};

  [[nodiscard]] MANYRANK_HOST_DEVICE bool writes_all() const {
    return chunk != 0 || ring_count == 0;
  }
};

// The kernel's body on the CPU, for every thread index of its grid, those past the end included.
void run_on_host(const Launch& launch);
// Queues the kernel on a cudaStream_t, and returns a cudaError_t. Only libmanyrank_cuda has this.
int launch_on_gpu(const Launch& launch, void* stream);

}  // namespace manyrank::kernels
