#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "manyrank/sim/memory_use.h"

namespace manyrank::sim {

// Remembers which blocks of a device were allocated at certain moments. A block's role may become
// known only after such a moment, so nothing is added up until it is asked for.
class Holdings {
 public:
  enum class Moment : std::uint8_t { peak, failure };

  // Returns the block's number. The first is 1.
  std::uint64_t add(const Allocation& request, std::int64_t bytes);
  // What a backward pass frees, and has not allocated, was saved for it.
  void remove(std::uint64_t number, bool is_in_backward);
  void set_role(std::uint64_t number, MemoryRole role);

  // That moment is now.
  void mark(Moment moment);
  [[nodiscard]] HeldMemory at(Moment moment) const;

 private:
  struct Holding {
    std::int64_t bytes = 0;
    SiteId site{};
    MemoryRole role{};
    bool is_from_backward = false;
  };
  struct Mark {
    std::uint64_t last_number = 0;
    std::vector<Holding> freed_since;
  };

  std::unordered_map<std::uint64_t, Holding> live_;
  std::array<Mark, 2> marks_;
  std::uint64_t last_number_ = 0;
};

}  // namespace manyrank::sim
