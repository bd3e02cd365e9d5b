#pragma once

// What one hop does to one element, on the CPU and on the GPU. Each class has `Bits`, the element
// in memory; `Value`, a type that holds it exactly; and operations whose results are already
// rounded to the element type.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "minifloat.h"

namespace manyrank::kernels {

template <typename T>
struct IntegerArithmetic {
  using Bits = std::make_unsigned_t<T>;
  using Value = T;

  MANYRANK_HOST_DEVICE static T load(Bits bits) { return static_cast<T>(bits); }
  MANYRANK_HOST_DEVICE static Bits store(T value) { return static_cast<Bits>(value); }
  MANYRANK_HOST_DEVICE static T add(T a, T b) { return static_cast<T>(store(a) + store(b)); }
  MANYRANK_HOST_DEVICE static T mul(T a, T b) { return static_cast<T>(store(a) * store(b)); }
  MANYRANK_HOST_DEVICE static T mul_add(T x, T scale, T sum) { return add(mul(x, scale), sum); }
  MANYRANK_HOST_DEVICE static T min(T a, T b) { return a < b ? a : b; }
  MANYRANK_HOST_DEVICE static T max(T a, T b) { return a < b ? b : a; }
  MANYRANK_HOST_DEVICE static T divide(T sum, int ranks) {
    using Wide = std::common_type_t<T, int>;
    return static_cast<T>(static_cast<Wide>(sum) / static_cast<Wide>(ranks));
  }
};

template <typename T>
MANYRANK_HOST_DEVICE T min_number(T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  if (a == b) return std::signbit(a) ? a : b;
  return a < b ? a : b;
}

template <typename T>
MANYRANK_HOST_DEVICE T max_number(T a, T b) {
  return -min_number(-a, -b);
}

template <typename T, typename Unsigned, Unsigned kNan>
struct NativeArithmetic {
  using Bits = Unsigned;
  using Value = T;
  static constexpr Bits kCanonicalNan = kNan;

  MANYRANK_HOST_DEVICE static T load(Bits bits) { return same_bits<T>(bits); }
  MANYRANK_HOST_DEVICE static Bits store(T value) {
    return std::isnan(value) ? kNan : same_bits<Bits>(value);
  }
  MANYRANK_HOST_DEVICE static T add(T a, T b) { return a + b; }
  MANYRANK_HOST_DEVICE static T mul(T a, T b) { return a * b; }
  MANYRANK_HOST_DEVICE static T mul_add(T x, T scale, T sum) { return std::fma(x, scale, sum); }
  MANYRANK_HOST_DEVICE static T min(T a, T b) { return min_number(a, b); }
  MANYRANK_HOST_DEVICE static T max(T a, T b) { return max_number(a, b); }
};

using Float32Arithmetic = NativeArithmetic<float, std::uint32_t, 0x7FFFFFFFU>;
using Float64Arithmetic = NativeArithmetic<double, std::uint64_t, 0xFFF8000000000000U>;

// a + b, with an inexact result moved to the neighbour whose last bit is set. Rounding that to a
// narrower type gives what rounding the exact sum would.
MANYRANK_HOST_DEVICE inline double add_round_to_odd(double a, double b) {
  const double sum = a + b;
  const double b_part = sum - a;
  const double error = (a - (sum - b_part)) + (b - b_part);
  if (error == 0 || !std::isfinite(sum)) return sum;
  const std::uint64_t overshot = (error < 0) != (sum < 0) ? 1 : 0;
  return same_bits<double>((same_bits<std::uint64_t>(sum) - overshot) | 1U);
}

// float16 and bfloat16: each operation rounds once. A float is wide enough that rounding a sum or
// a product twice makes no difference.
template <typename Format>
struct Float16Arithmetic {
  using Bits = std::uint16_t;
  using Value = float;

  MANYRANK_HOST_DEVICE static float load(Bits bits) { return Format::decode(bits); }
  template <typename T>
  MANYRANK_HOST_DEVICE static Bits store(T value) {
    return Format::encode(value);
  }
  MANYRANK_HOST_DEVICE static float add(float a, float b) { return Format::round(a + b); }
  MANYRANK_HOST_DEVICE static float mul(float a, float b) { return Format::round(a * b); }
  MANYRANK_HOST_DEVICE static float mul_add(float x, float scale, float sum) {
    return Format::round(add_round_to_odd(static_cast<double>(x) * scale, sum));
  }
  MANYRANK_HOST_DEVICE static float min(float a, float b) { return min_number(a, b); }
  MANYRANK_HOST_DEVICE static float max(float a, float b) { return max_number(a, b); }
};

// float8 has no arithmetic of its own: each operation is done in float16, then narrowed.
template <typename Format>
struct Float8Arithmetic {
  using Bits = std::uint8_t;
  using Value = float;
  using Half = Float16Arithmetic<Float16>;

  MANYRANK_HOST_DEVICE static float load(Bits bits) { return Format::decode(bits); }
  template <typename T>
  MANYRANK_HOST_DEVICE static Bits store(T value) {
    return static_cast<Bits>(Format::encode(value));
  }
  MANYRANK_HOST_DEVICE static float add(float a, float b) { return Format::round(Half::add(a, b)); }
  MANYRANK_HOST_DEVICE static float mul(float a, float b) { return Format::round(Half::mul(a, b)); }
  MANYRANK_HOST_DEVICE static float mul_add(float x, float scale, float sum) {
    return add(mul(x, scale), sum);
  }
  MANYRANK_HOST_DEVICE static float min(float a, float b) {
    return Format::round(min_number(a, b));
  }
  MANYRANK_HOST_DEVICE static float max(float a, float b) {
    return Format::round(max_number(a, b));
  }
};

// What a rank does with its input and the result so far.
template <typename A, typename V>
MANYRANK_HOST_DEVICE V hop(ReduceOp op, bool fused, V input, V scale, V so_far) {
  switch (op) {
    case ReduceOp::prod:
      return A::mul(input, so_far);
    case ReduceOp::max:
      return A::max(input, so_far);
    case ReduceOp::min:
      return A::min(input, so_far);
    case ReduceOp::premul_sum:
      return fused ? A::mul_add(input, scale, so_far) : A::add(A::mul(input, scale), so_far);
    default:
      return A::add(input, so_far);
  }
}

// Calls `use` with a value of the type's class.
template <typename Use>
auto with_arithmetic(DataType type, const Use& use) {
  switch (type) {
    case DataType::int8:
      return use(IntegerArithmetic<std::int8_t>());
    case DataType::uint8:
      return use(IntegerArithmetic<std::uint8_t>());
    case DataType::int32:
      return use(IntegerArithmetic<std::int32_t>());
    case DataType::uint32:
      return use(IntegerArithmetic<std::uint32_t>());
    case DataType::int64:
      return use(IntegerArithmetic<std::int64_t>());
    case DataType::uint64:
      return use(IntegerArithmetic<std::uint64_t>());
    case DataType::float16:
      return use(Float16Arithmetic<Float16>());
    case DataType::float32:
      return use(Float32Arithmetic());
    case DataType::float64:
      return use(Float64Arithmetic());
    case DataType::bfloat16:
      return use(Float16Arithmetic<Bfloat16>());
    case DataType::float8_e4m3:
      return use(Float8Arithmetic<Float8E4m3>());
    default:
      return use(Float8Arithmetic<Float8E5m2>());
  }
}

}  // namespace manyrank::kernels
