#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "manyrank/kernels/types.h"

namespace manyrank::kernels {

// std::bit_cast, which device code lacks.
template <typename To, typename From>
MANYRANK_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// A floating-point format of at most 16 bits. A float holds each of its values exactly.
// `kLargest` is the largest finite magnitude, `kInfinity` is 0 where the format has none, and
// `kNan` is the NaN that arithmetic produces. float8 saturates: what is too large becomes
// `kLargest`.
template <int kExponentBits, int kFractionBits, unsigned kLargest, unsigned kInfinity,
          unsigned kNan>
struct Minifloat {
  static constexpr unsigned kSign = 1U << (kExponentBits + kFractionBits);
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;

  MANYRANK_HOST_DEVICE static float decode(std::uint16_t bits) {
    const std::uint32_t magnitude = bits & (kSign - 1);
    const std::uint32_t sign = (bits & kSign) != 0 ? 0x80000000U : 0;
    if (magnitude > kLargest) {
      return same_bits<float>(magnitude == kInfinity ? sign | 0x7F800000U : 0x7FC00000U);
    }
    return same_bits<float>(sign | magnitude << (23 - kFractionBits)) *
           same_bits<float>(static_cast<std::uint32_t>(254 - kBias) << 23U);
  }

  // Rounds a float or a double to nearest, ties to even.
  template <typename T>
  MANYRANK_HOST_DEVICE static std::uint16_t encode(T value) {
    using Wide = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    constexpr int kWideFraction = std::numeric_limits<T>::digits - 1;
    constexpr Wide kWideBias = std::numeric_limits<T>::max_exponent - 1;
    constexpr int kDropped = kWideFraction - kFractionBits;
    constexpr Wide kUnit = Wide{1} << kWideFraction;
    constexpr Wide kRebias = (kWideBias - kBias) * kUnit;

    const Wide size = same_bits<Wide>(value) & (~Wide{0} >> 1U);
    if (size > (2 * kWideBias + 1) * kUnit) return kNan;
    Wide magnitude =
        (size - kRebias + (Wide{1} << (kDropped - 1)) - 1 + (size >> kDropped & 1U)) >> kDropped;
    if (size < kRebias + kUnit) {
      // The last bit of this number is worth one subnormal step, so adding it rounds.
      constexpr Wide kShifter = kRebias + (kDropped + 1) * kUnit;
      magnitude = same_bits<Wide>(same_bits<T>(size) + same_bits<T>(kShifter)) - kShifter;
    }
    if (magnitude > kLargest) magnitude = kSign == 0x80 ? kLargest : kInfinity;
    return static_cast<std::uint16_t>((size != same_bits<Wide>(value) ? kSign : 0) | magnitude);
  }

  template <typename T>
  MANYRANK_HOST_DEVICE static float round(T value) {
    return decode(encode(value));
  }
};

using Float16 = Minifloat<5, 10, 0x7BFF, 0x7C00, 0x7FFF>;
using Bfloat16 = Minifloat<8, 7, 0x7F7F, 0x7F80, 0x7FFF>;
using Float8E4m3 = Minifloat<4, 3, 0x7E, 0, 0x7F>;
using Float8E5m2 = Minifloat<5, 2, 0x7B, 0x7C, 0x7F>;

}  // namespace manyrank::kernels
