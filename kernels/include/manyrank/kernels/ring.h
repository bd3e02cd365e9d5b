#pragma once

// Which chunk of a ring all-reduce holds an element. The CPU and the GPU both ask here.

#include <cstdint>

#include "manyrank/kernels/types.h"

namespace manyrank::kernels {

// Chunks begin at multiples of this, counted from the start of a block.
inline constexpr std::uint64_t kPackBytes = 16;

// Its elements go round the ring once, starting after position `last` and ending at it.
struct Chunk {
  std::uint64_t end = 0;
  int last = 0;
};

// A channel has `count` elements of `width` bytes. Each loop hands a chunk of `full` elements to
// each rank, and the last loop shrinks its chunks to fit what is left.
MANYRANK_HOST_DEVICE inline Chunk chunk_at(std::uint64_t index, std::uint64_t count,
                                           std::uint64_t width, std::uint64_t full, int ranks) {
  const std::uint64_t loop = full * ranks;
  const std::uint64_t base = index / loop * loop;
  const std::uint64_t round = kPackBytes / width * ranks;
  const std::uint64_t size =
      count - base >= loop ? full : (count - base + round - 1) / round * (kPackBytes / width);
  const std::uint64_t last = (index - base) / size;
  const std::uint64_t end = base + (last + 1) * size;
  return {end < count ? end : count, static_cast<int>(last)};
}

}  // namespace manyrank::kernels
