#pragma once

#include <cstdint>

namespace manyrank::kernels {

// A floating-point format of at most 16 bits. A double holds each of its values exactly.
struct Minifloat {
  int exponent_bits;
  int fraction_bits;
  std::uint16_t largest;   // the largest finite magnitude
  std::uint16_t infinity;  // 0 where the format has none
  std::uint16_t nan;       // the NaN that arithmetic produces
  bool saturates;          // whether what is too large, infinity too, becomes `largest`

  [[nodiscard]] double decode(std::uint16_t bits) const;
  // Rounds to nearest, ties to even.
  [[nodiscard]] std::uint16_t encode(double value) const;
  [[nodiscard]] double round(double value) const { return decode(encode(value)); }
};

inline constexpr Minifloat kFloat16{5, 10, 0x7BFF, 0x7C00, 0x7FFF, false};
inline constexpr Minifloat kBfloat16{8, 7, 0x7F7F, 0x7F80, 0x7FFF, false};
inline constexpr Minifloat kFloat8E4m3{4, 3, 0x7E, 0, 0x7F, true};
inline constexpr Minifloat kFloat8E5m2{5, 2, 0x7B, 0x7C, 0x7F, true};

}  // namespace manyrank::kernels
