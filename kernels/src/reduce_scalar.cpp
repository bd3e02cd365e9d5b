#include <cassert>
#include <cstring>

#include "arithmetic.h"
#include "fold.h"
#include "manyrank/kernels/reduce.h"

namespace manyrank::kernels {
namespace {

template <typename A>
typename A::Value fold_element(const Fold& fold, std::size_t index) {
  using Bits = typename A::Bits;
  const auto input = [&](std::size_t operand) {
    Bits bits;
    std::memcpy(&bits, fold.data(operand) + index * sizeof(Bits), sizeof(Bits));
    return A::load(bits);
  };
  const auto scale = [&](std::size_t operand) {
    return A::load(static_cast<Bits>(fold.scale(operand)));
  };

  auto result = fold.op() == ReduceOp::premul_sum ? A::mul(input(0), scale(0)) : input(0);
  for (std::size_t i = 1; i < fold.size(); ++i) {
    switch (fold.op()) {
      case ReduceOp::sum:
      case ReduceOp::avg:
        result = A::add(input(i), result);
        break;
      case ReduceOp::prod:
        result = A::mul(input(i), result);
        break;
      case ReduceOp::max:
        result = A::max(input(i), result);
        break;
      case ReduceOp::min:
        result = A::min(input(i), result);
        break;
      case ReduceOp::premul_sum:
        result = fold.fused() ? A::mul_add(input(i), scale(i), result)
                              : A::add(A::mul(input(i), scale(i)), result);
        break;
    }
  }
  if constexpr (std::is_integral_v<typename A::Value>) {
    if (fold.op() == ReduceOp::avg) result = A::divide(result, fold.ranks());
  }
  return result;
}

template <typename A>
void fold_range(const Fold& fold, std::byte* out, std::size_t begin, std::size_t end) {
  for (std::size_t index = begin; index < end; ++index) {
    const typename A::Bits bits = A::store(fold_element<A>(fold, index));
    std::memcpy(out + index * sizeof(bits), &bits, sizeof(bits));
  }
}

}  // namespace

void fold_scalar(const Fold& fold, std::byte* out, std::size_t begin, std::size_t end) {
  assert(fold.size() > 0);
  if (begin == end) return;
  if (fold.is_copy()) {
    const std::size_t width = size_of(fold.type());
    std::memmove(out + begin * width, fold.data(0) + begin * width, (end - begin) * width);
    return;
  }
  switch (fold.type()) {
    case DataType::int8:
      return fold_range<IntegerArithmetic<std::int8_t>>(fold, out, begin, end);
    case DataType::uint8:
      return fold_range<IntegerArithmetic<std::uint8_t>>(fold, out, begin, end);
    case DataType::int32:
      return fold_range<IntegerArithmetic<std::int32_t>>(fold, out, begin, end);
    case DataType::uint32:
      return fold_range<IntegerArithmetic<std::uint32_t>>(fold, out, begin, end);
    case DataType::int64:
      return fold_range<IntegerArithmetic<std::int64_t>>(fold, out, begin, end);
    case DataType::uint64:
      return fold_range<IntegerArithmetic<std::uint64_t>>(fold, out, begin, end);
    case DataType::float16:
      return fold_range<Float16Arithmetic<kFloat16>>(fold, out, begin, end);
    case DataType::float32:
      return fold_range<Float32Arithmetic>(fold, out, begin, end);
    case DataType::float64:
      return fold_range<Float64Arithmetic>(fold, out, begin, end);
    case DataType::bfloat16:
      return fold_range<Float16Arithmetic<kBfloat16>>(fold, out, begin, end);
    case DataType::float8_e4m3:
      return fold_range<Float8Arithmetic<kFloat8E4m3>>(fold, out, begin, end);
    case DataType::float8_e5m2:
      return fold_range<Float8Arithmetic<kFloat8E5m2>>(fold, out, begin, end);
  }
}

void reduce_scalar(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
                   std::size_t count, Variant variant) {
  fold_scalar(Fold(type, op, operands, variant), out, 0, count);
}

}  // namespace manyrank::kernels
