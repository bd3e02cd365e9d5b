#pragma once

// How much of a device a context has used, and for what.

#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

#include "manyrank/sim/allocation.h"

namespace manyrank::sim {

// The blocks that were allocated at one moment.
struct HeldMemory {
  struct Line {
    SiteId site{};
    std::int64_t bytes = 0;
  };

  std::array<std::int64_t, kMemoryRoles> by_role{};
  std::vector<Line> lines;  // the few that had allocated the most, from the largest down
  static auto fields(auto& self) { return std::tie(self.by_role, self.lines); }
};

// The program cannot reset these peaks.
struct MemoryUse {
  int device = 0;
  std::int64_t capacity = 0;
  HeldMemory at_peak;  // of the allocated bytes
  std::int64_t peak_reserved = 0;
  std::int64_t peak_needed = 0;  // of the reserved bytes that the cache could not have given up

  // At the last allocation that has failed, if there is one.
  bool has_failed = false;
  HeldMemory at_failure;
  std::int64_t reserved_at_failure = 0;

  static auto fields(auto& self) {
    return std::tie(self.device, self.capacity, self.at_peak, self.peak_reserved, self.peak_needed,
                    self.has_failed, self.at_failure, self.reserved_at_failure);
  }
};

}  // namespace manyrank::sim
