// Vectors run across elements, never across operands, so they change no bit of a result.

#include "fold.h"
#include "manyrank/kernels/reduce.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reduce_simd.cpp"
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

template <typename L, ReduceOp kOp>
void fold_vectors(const Fold& fold, std::byte* out, std::size_t count) {
  using Bits = typename L::Bits;
  const std::size_t lanes = hn::Lanes(typename L::D());
  std::size_t index = 0;
  for (; index + lanes <= count; index += lanes) {
    const std::size_t offset = index * sizeof(Bits);
    bool unsure = false;
    auto result = L::load(fold.data(0) + offset);
    if constexpr (kOp == ReduceOp::premul_sum) {
      result = L::round(hn::Mul(result, L::splat(static_cast<Bits>(fold.scale(0)))));
    }
    for (std::size_t i = 1; i < fold.size(); ++i) {
      const auto input = L::load(fold.data(i) + offset);
      if constexpr (kOp == ReduceOp::sum) {
        result = L::round(hn::Add(input, result));
      } else if constexpr (kOp == ReduceOp::prod) {
        result = L::round(hn::Mul(input, result));
      } else if constexpr (kOp == ReduceOp::max) {
        result = max_lanes(input, result);
      } else if constexpr (kOp == ReduceOp::min) {
        result = min_lanes(input, result);
      } else {
        const auto scale = L::splat(static_cast<Bits>(fold.scale(i)));
        result = fold.fused() ? L::mul_add(input, scale, result, unsure)
                              : L::round(hn::Add(L::round(hn::Mul(input, scale)), result));
      }
    }
    if (unsure) {
      fold_scalar(fold, out, index, index + lanes);
    } else {
      L::store(result, out + offset);
    }
  }
  fold_scalar(fold, out, index, count);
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

}  // namespace
}  // namespace manyrank::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace manyrank::kernels {

HWY_EXPORT(fold_simd);

void reduce(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
            std::size_t count, Variant variant) {
  const Fold fold(type, op, operands, variant);
  if (fold.is_copy()) return fold_scalar(fold, out, 0, count);
  HWY_DYNAMIC_DISPATCH(fold_simd)(fold, out, count);
}

}  // namespace manyrank::kernels
#endif
