// Vectors of each floating-point type, the counterpart of arithmetic.h. Highway includes this
// file once per instruction set, hence the toggled guard.
#if defined(MANYRANK_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MANYRANK_LANES_INL_H
#undef MANYRANK_LANES_INL_H
#else
#define MANYRANK_LANES_INL_H
#endif

#include <hwy/highway.h>

#include "arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace manyrank::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// In every class, mul_add() sets `unsure` where it cannot promise the definition's bits.

template <typename Scalar>
struct NativeLanes {
  using Bits = typename Scalar::Bits;
  using T = typename Scalar::Value;
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;

  static HWY_INLINE V load(const std::byte* from) {
    return hn::LoadU(D(), reinterpret_cast<const T*>(from));
  }
  static HWY_INLINE V splat(Bits bits) { return hn::Set(D(), Scalar::load(bits)); }
  static HWY_INLINE void store(V v, std::byte* to) {
    const V nan = hn::BitCast(D(), hn::Set(hn::RebindToUnsigned<D>(), Scalar::kCanonicalNan));
    hn::StoreU(hn::IfThenElse(hn::IsNaN(v), nan, v), D(), reinterpret_cast<T*>(to));
  }
  static HWY_INLINE V round(V v) { return v; }
  static HWY_INLINE V mul_add(V x, V scale, V sum, bool& unsure) {
    unsure = HWY_NATIVE_FMA == 0;
    return hn::MulAdd(x, scale, sum);
  }
};

// float16 and bfloat16 ride in float32 lanes, which are wide enough that rounding a sum or a
// product twice equals rounding it once. Conversions are bit arithmetic, unless the CPU has
// F16C: Highway's emulations do not round to nearest on every target and version.
template <typename Format>
struct NarrowLanes {
  using Bits = std::uint16_t;
  using D = hn::ScalableTag<float>;
  using U = hn::RebindToUnsigned<D>;
  using V = hn::Vec<D>;

  static HWY_INLINE V load(const std::byte* from) {
    if constexpr (Format::kIsNative) {
      using Half = hwy::float16_t;
      return hn::PromoteTo(D(),
                           hn::LoadU(hn::Rebind<Half, D>(), reinterpret_cast<const Half*>(from)));
    }
    const auto bits = hn::LoadU(hn::Rebind<Bits, D>(), reinterpret_cast<const Bits*>(from));
    return Format::widen(hn::PromoteTo(U(), bits));
  }
  static HWY_INLINE V splat(Bits bits) { return Format::widen(hn::Set(U(), bits)); }
  static HWY_INLINE void store(V v, std::byte* to) {
    const auto bits =
        hn::IfThenElse(hn::RebindMask(U(), hn::IsNaN(v)), hn::Set(U(), 0x7FFF), Format::narrow(v));
    const hn::Rebind<Bits, D> narrow;
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(hn::RebindToSigned<D>(), bits)), narrow,
               reinterpret_cast<Bits*>(to));
  }
  static HWY_INLINE V round(V v) {
    if constexpr (Format::kIsNative)
      return hn::PromoteTo(D(), hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), v));
    return Format::round(v);
  }

  // The product is exact in float32 unless it leaves float32's range. The sum is rounded to odd.
  static HWY_INLINE V mul_add(V x, V scale, V sum, bool& unsure) {
    const V zero = hn::Zero(D());
    const V product = hn::Mul(x, scale);
    const V total = hn::Add(product, sum);
    const V sum_part = hn::Sub(total, product);
    const V error = hn::Add(hn::Sub(product, hn::Sub(total, sum_part)), hn::Sub(sum, sum_part));

    const auto underflows =
        hn::AndNot(hn::Eq(x, zero), hn::Lt(hn::Abs(product), hn::Set(D(), 0x1p-126F)));
    unsure |= !hn::AllTrue(D(), hn::AndNot(underflows, hn::IsFinite(error)));

    const auto bits = hn::BitCast(U(), total);
    const auto overshot = hn::ShiftRight<31>(hn::Xor(bits, hn::BitCast(U(), error)));
    const V odd = hn::BitCast(D(), hn::Or(hn::Sub(bits, overshot), hn::Set(U(), 1)));
    return round(hn::IfThenElse(hn::Eq(error, zero), total, odd));
  }
};

struct Bfloat16Format {
  static constexpr bool kIsNative = false;
  using D = hn::ScalableTag<float>;
  using U = hn::RebindToUnsigned<D>;

  static HWY_INLINE hn::Vec<D> widen(hn::Vec<U> bits) {
    return hn::BitCast(D(), hn::ShiftLeft<16>(bits));
  }
  static HWY_INLINE hn::Vec<U> narrow(hn::Vec<D> v) {
    return hn::ShiftRight<16>(hn::BitCast(U(), v));
  }
  // A NaN here has the payload of a bfloat16 or none, so the carry cannot reach its exponent.
  static HWY_INLINE hn::Vec<D> round(hn::Vec<D> v) {
    const auto bias = hn::Add(hn::And(narrow(v), hn::Set(U(), 1)), hn::Set(U(), 0x7FFF));
    return hn::BitCast(D(), hn::And(hn::Add(hn::BitCast(U(), v), bias), hn::Set(U(), 0xFFFF0000)));
  }
};

struct Float16Format {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  static constexpr bool kIsNative = true;
#else
  static constexpr bool kIsNative = false;
#endif
  using D = hn::ScalableTag<float>;
  using U = hn::RebindToUnsigned<D>;
  using V = hn::Vec<D>;

  static HWY_INLINE V exponent_mask() { return hn::BitCast(D(), hn::Set(U(), 0x7F800000)); }

  static HWY_INLINE V widen(hn::Vec<U> bits) {
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(U(), 0x8000)));
    const auto shifted = hn::ShiftLeft<13>(hn::And(bits, hn::Set(U(), 0x7FFF)));
    const V value = hn::Mul(hn::BitCast(D(), shifted), hn::Set(D(), 0x1p112F));
    const auto special = hn::Ge(value, hn::Set(D(), 0x1p16F));
    return hn::Or(hn::Or(value, hn::IfThenElseZero(special, exponent_mask())),
                  hn::BitCast(D(), sign));
  }
  static HWY_INLINE hn::Vec<U> narrow(V v) {
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(U(), v)), hn::Set(U(), 0x8000));
    const V scaled = hn::Mul(hn::Min(hn::Abs(v), hn::Set(D(), 0x1p16F)), hn::Set(D(), 0x1p-112F));
    return hn::Or(sign, hn::ShiftRight<13>(hn::BitCast(U(), scaled)));
  }
  // Adding 2^13 times the value's own power of two pushes out the bits that float16 lacks.
  static HWY_INLINE V round(V v) {
    const V power = hn::Min(hn::Max(hn::And(v, exponent_mask()), hn::Set(D(), 0x1p-14F)),
                            hn::Set(D(), 0x1p16F));
    const V shifter = hn::Mul(power, hn::Set(D(), 0x1p13F));
    const V rounded = hn::Sub(hn::Add(hn::Abs(v), shifter), shifter);
    const auto overflows = hn::Ge(rounded, hn::Set(D(), 0x1p16F));
    return hn::CopySign(hn::IfThenElse(overflows, exponent_mask(), rounded), v);
  }
};

}  // namespace manyrank::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
