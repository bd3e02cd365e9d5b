#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// Which bytes of its extent an access touches: `run` of them at each point of a grid.
struct Pattern {
  struct Axis {
    std::uint64_t stride = 0;  // in bytes
    std::uint64_t count = 0;
    std::vector<std::uint64_t> picks;  // if not empty, only these of the indices

    auto operator<=>(const Axis&) const = default;
  };

  std::uint64_t run = 0;
  std::vector<Axis> axes;

  auto operator<=>(const Pattern&) const = default;
};

// Bytes of device memory that an op or a transfer reads or writes.
struct Access {
  Address begin{};
  std::uint64_t size = 0;
  bool writes = false;
  std::shared_ptr<const Pattern> pattern;  // null if it touches all of them

  // Whether both touch a byte that one of them writes.
  [[nodiscard]] bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && size != 0 && other.size != 0 &&
           begin < other.begin + other.size && other.begin < begin + size &&
           ((!pattern && !other.pattern) || shares_a_byte_with(other));
  }

 private:
  [[nodiscard]] bool shares_a_byte_with(const Access& other) const;
};

}  // namespace manyrank::sim
