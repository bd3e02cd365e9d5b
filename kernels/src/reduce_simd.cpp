// Vectors run across elements, never across operands, so they change no bit of a result.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "fold.h"
#include "manyrank/kernels/reduce.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reduce_simd.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace manyrank::kernels::HWY_NAMESPACE {
namespace {

template <typename V>
HWY_INLINE V min_lanes(V a, V b) {
  const V lower = hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), a, b);
  return hn::IfThenElse(hn::Eq(a, b), hn::Or(a, b), lower);
}

template <typename V>
HWY_INLINE V max_lanes(V a, V b) {
  const V higher = hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(b)), a, b);
  return hn::IfThenElse(hn::Eq(a, b), hn::And(a, b), higher);
}

// Operands are taken one at a time, over a tile whose running results stay in the nearest cache.
// So no hop waits for the last one's rounding.
constexpr std::size_t kTileBytes = 1024;

// With kExactProducts, rounding the sum in the lanes and then to the type is the fused result.
template <typename L, ReduceOp kOp, bool kExactProducts>
HWY_INLINE void fold_operand(const Fold& fold, std::size_t operand, std::size_t first,
                             std::size_t count, hn::TFromD<typename L::D>* HWY_RESTRICT results,
                             bool* HWY_RESTRICT unsure) {
  using Bits = typename L::Bits;
  const typename L::D d;
  const std::byte* const data = fold.data(operand) + first * sizeof(Bits);
  const auto scale = L::splat(static_cast<Bits>(fold.scale(operand)));
  const bool fused = fold.fused();
  for (std::size_t index = 0; index < count; index += hn::Lanes(d)) {
    __builtin_prefetch(data + index * sizeof(Bits) + kTileBytes);
    const auto input = L::load(data + index * sizeof(Bits));
    auto result = hn::Load(d, results + index);
    if constexpr (kOp == ReduceOp::sum) {
      result = L::round(hn::Add(input, result));
    } else if constexpr (kOp == ReduceOp::prod) {
      result = L::round(hn::Mul(input, result));
    } else if constexpr (kOp == ReduceOp::max) {
      result = max_lanes(input, result);
    } else if constexpr (kOp == ReduceOp::min) {
      result = min_lanes(input, result);
    } else if constexpr (kExactProducts) {
      result = L::round(hn::MulAdd(input, scale, result));
    } else {
      result = fused ? L::mul_add(input, scale, result, unsure[index / hn::Lanes(d)])
                     : L::round(hn::Add(L::round(hn::Mul(input, scale)), result));
    }
    hn::Store(result, d, results + index);
  }
}

template <typename L, ReduceOp kOp, bool kExactProducts = false>
void fold_vectors(const Fold& fold, std::byte* out, std::size_t count) {
  using Bits = typename L::Bits;
  using T = hn::TFromD<typename L::D>;
  constexpr std::size_t kTile = kTileBytes / sizeof(T);
  const typename L::D d;
  const std::size_t lanes = hn::Lanes(d);
  const std::size_t whole = count / lanes * lanes;
  const auto scale = L::splat(static_cast<Bits>(fold.scale(0)));
  for (std::size_t first = 0; first < whole; first += kTile) {
    const std::size_t size = std::min(kTile, whole - first);
    HWY_ALIGN std::array<T, kTile> results;
    std::array<bool, kTile> unsure;
    std::fill_n(unsure.begin(), size / lanes, false);
    const std::byte* const data = fold.data(0) + first * sizeof(Bits);
    for (std::size_t index = 0; index < size; index += lanes) {
      __builtin_prefetch(data + index * sizeof(Bits) + kTileBytes);
      auto result = L::load(data + index * sizeof(Bits));
      if constexpr (kOp == ReduceOp::premul_sum) result = L::round(hn::Mul(result, scale));
      hn::Store(result, d, &results[index]);
    }
    for (std::size_t operand = 1; operand < fold.size(); ++operand) {
      fold_operand<L, kOp, kExactProducts>(fold, operand, first, size, results.data(),
                                           unsure.data());
    }
    for (std::size_t index = 0; index < size; index += lanes) {
      if (unsure[index / lanes]) {
        fold_scalar(fold, out, first + index, first + index + lanes);
      } else {
        L::store(hn::Load(d, &results[index]), out + (first + index) * sizeof(Bits));
      }
    }
  }
  fold_scalar(fold, out, whole, count);
}

// Scaling by 2^-k adds no bit to a narrow value, and for k up to 14 it loses none in float32. The
// hop is then a sum of two narrow values, which may be rounded twice. Most averages are such.
bool has_exact_products(const Fold& fold) {
  for (std::size_t operand = 0; operand < fold.size(); ++operand) {
    int exponent = 0;
    const double fraction = std::frexp(from_element(fold.type(), fold.scale(operand)), &exponent);
    if (fraction != 0.5 || exponent > 1 || exponent < -13) return false;
  }
  return fold.fused();
}

template <typename L>
void fold_type(const Fold& fold, std::byte* out, std::size_t count) {
  switch (fold.op()) {
    case ReduceOp::sum:
      return fold_vectors<L, ReduceOp::sum>(fold, out, count);
    case ReduceOp::prod:
      return fold_vectors<L, ReduceOp::prod>(fold, out, count);
    case ReduceOp::max:
      return fold_vectors<L, ReduceOp::max>(fold, out, count);
    case ReduceOp::min:
      return fold_vectors<L, ReduceOp::min>(fold, out, count);
    case ReduceOp::avg:
    case ReduceOp::premul_sum:
      if constexpr (sizeof(typename L::Bits) == 2) {
        if (has_exact_products(fold))
          return fold_vectors<L, ReduceOp::premul_sum, true>(fold, out, count);
      }
      return fold_vectors<L, ReduceOp::premul_sum>(fold, out, count);
  }
}

void fold_simd(const Fold& fold, std::byte* out, std::size_t count) {
  switch (fold.type()) {
    case DataType::float32:
      return fold_type<NativeLanes<Float32Arithmetic>>(fold, out, count);
#if HWY_HAVE_FLOAT64
    case DataType::float64:
      return fold_type<NativeLanes<Float64Arithmetic>>(fold, out, count);
#endif
    case DataType::float16:
      return fold_type<NarrowLanes<Float16Format>>(fold, out, count);
    case DataType::bfloat16:
      return fold_type<NarrowLanes<Bfloat16Format>>(fold, out, count);
    default:
      return fold_scalar(fold, out, 0, count);
  }
}

void stream_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  const hn::ScalableTag<std::uint32_t> d;
  const std::size_t step = hn::Lanes(d) * sizeof(std::uint32_t);
  std::size_t at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % step);
  std::memcpy(to, from, at);
  for (const hn::Repartition<std::uint8_t, decltype(d)> bytes; at + step <= size; at += step) {
    const auto vector = hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from + at));
    hn::Stream(hn::BitCast(d, vector), d, reinterpret_cast<std::uint32_t*>(to + at));
  }
  std::memcpy(to + at, from + at, size - at);
  hwy::FlushStream();
}

}  // namespace
}  // namespace manyrank::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyrank::kernels {

HWY_EXPORT(fold_simd);
HWY_EXPORT(stream_bytes);

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size) {
  HWY_DYNAMIC_DISPATCH(stream_bytes)(to, from, size);
}

void reduce(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
            std::size_t count, Variant variant) {
  const Fold fold(type, op, operands, variant);
  if (fold.is_copy()) return fold_scalar(fold, out, 0, count);
  HWY_DYNAMIC_DISPATCH(fold_simd)(fold, out, count);
}

}  // namespace manyrank::kernels
#endif
