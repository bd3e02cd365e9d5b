#pragma once

// What one hop does to one element, for each family of types. Each class has `Bits`, the element
// in memory; `Value`, a type that holds it exactly; and operations whose results are already
// rounded to the element type.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "minifloat.h"

namespace manyrank::kernels {

template <typename T>
struct IntegerArithmetic {
  using Bits = std::make_unsigned_t<T>;
  using Value = T;

  static T load(Bits bits) { return static_cast<T>(bits); }
  static Bits store(T value) { return static_cast<Bits>(value); }
  static T add(T a, T b) { return static_cast<T>(store(a) + store(b)); }
  static T mul(T a, T b) { return static_cast<T>(store(a) * store(b)); }
  static T mul_add(T x, T scale, T sum) { return add(mul(x, scale), sum); }
  static T min(T a, T b) { return std::min(a, b); }
  static T max(T a, T b) { return std::max(a, b); }
  static T divide(T sum, std::size_t ranks) {
    using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    return static_cast<T>(static_cast<Wide>(sum) / static_cast<Wide>(ranks));
  }
};

template <typename T>
T min_number(T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  if (a == b) return std::signbit(a) ? a : b;
  return std::min(a, b);
}

template <typename T>
T max_number(T a, T b) {
  return -min_number(-a, -b);
}

template <typename T, typename Unsigned, Unsigned kNan>
struct NativeArithmetic {
  using Bits = Unsigned;
  using Value = T;
  static constexpr Bits kCanonicalNan = kNan;

  static T load(Bits bits) { return std::bit_cast<T>(bits); }
  static Bits store(T value) { return std::isnan(value) ? kNan : std::bit_cast<Bits>(value); }
  static T add(T a, T b) { return a + b; }
  static T mul(T a, T b) { return a * b; }
  static T mul_add(T x, T scale, T sum) { return std::fma(x, scale, sum); }
  static T min(T a, T b) { return min_number(a, b); }
  static T max(T a, T b) { return max_number(a, b); }
};

using Float32Arithmetic = NativeArithmetic<float, std::uint32_t, 0x7FFFFFFFU>;
using Float64Arithmetic = NativeArithmetic<double, std::uint64_t, 0xFFF8000000000000U>;

// a + b, with an inexact result moved to the neighbour whose last bit is set. Rounding that to a
// narrower type gives what rounding the exact sum would.
inline double add_round_to_odd(double a, double b) {
  const double sum = a + b;
  if (!std::isfinite(sum)) return sum;
  const double b_part = sum - a;
  const double error = (a - (sum - b_part)) + (b - b_part);
  if (error == 0 || (std::bit_cast<std::uint64_t>(sum) & 1U) != 0) return sum;
  return std::nextafter(sum, error > 0 ? HUGE_VAL : -HUGE_VAL);
}

// float16 and bfloat16: each operation rounds once.
template <const Minifloat& kFormat>
struct Float16Arithmetic {
  using Bits = std::uint16_t;
  using Value = double;

  static double load(Bits bits) { return kFormat.decode(bits); }
  static Bits store(double value) { return kFormat.encode(value); }
  static double add(double a, double b) { return kFormat.round(add_round_to_odd(a, b)); }
  static double mul(double a, double b) { return kFormat.round(a * b); }
  static double mul_add(double x, double scale, double sum) { return add(x * scale, sum); }
  static double min(double a, double b) { return min_number(a, b); }
  static double max(double a, double b) { return max_number(a, b); }
};

// float8 has no arithmetic of its own: each operation is done in float16, then narrowed.
template <const Minifloat& kFormat>
struct Float8Arithmetic {
  using Bits = std::uint8_t;
  using Value = double;
  using Half = Float16Arithmetic<kFloat16>;

  static double load(Bits bits) { return kFormat.decode(bits); }
  static Bits store(double value) { return static_cast<Bits>(kFormat.encode(value)); }
  static double add(double a, double b) { return kFormat.round(Half::add(a, b)); }
  static double mul(double a, double b) { return kFormat.round(Half::mul(a, b)); }
  static double mul_add(double x, double scale, double sum) { return add(mul(x, scale), sum); }
  static double min(double a, double b) { return kFormat.round(min_number(a, b)); }
  static double max(double a, double b) { return kFormat.round(max_number(a, b)); }
};

}  // namespace manyrank::kernels
