#pragma once

// What a framework's caching allocator knows of a block when it gives it out.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "manyrank/sim/stream.h"

namespace manyrank::sim {

// What a block is for. Whatever is not known to be one of the first four is a temporary.
enum class MemoryRole : std::uint8_t {
  parameter,
  gradient,
  optimizer_state,
  activation,
  temporary
};
inline constexpr std::size_t kMemoryRoles = 5;

// The settings of PYTORCH_CUDA_ALLOC_CONF that are modelled.
struct AllocatorSettings {
  bool expandable_segments = false;
  std::uint64_t max_split_size = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t max_non_split_rounding = std::uint64_t{20} << 20U;
  std::uint64_t roundup_power2_divisions = 1;

  // Takes text like "expandable_segments:True,max_split_size_mb:512", and passes over other keys.
  // Throws std::invalid_argument.
  void change(std::string_view text);
  static AllocatorSettings from_environment();
};

struct Allocation {
  Stream stream;
  std::size_t size = 0;
  AllocatorSettings settings;
  std::uint64_t graph_pool = 0;  // 0 is none
  SiteId site{};
  MemoryRole role = MemoryRole::temporary;
  bool is_in_backward = false;
  bool is_counted = true;  // false for a temporary that a GPU's kernel would not need
};

}  // namespace manyrank::sim
