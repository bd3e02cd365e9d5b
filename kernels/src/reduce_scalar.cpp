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
    result = hop<A>(fold.op(), fold.fused(), input(i), scale(i), result);
  }
  if constexpr (std::is_integral_v<typename A::Value>) {
    if (fold.op() == ReduceOp::avg) result = A::divide(result, static_cast<int>(fold.ranks()));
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
  with_arithmetic(fold.type(), [&]<typename A>(A) { fold_range<A>(fold, out, begin, end); });
}

void reduce_scalar(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
                   std::size_t count, Variant variant) {
  fold_scalar(Fold(type, op, operands, variant), out, 0, count);
}

}  // namespace manyrank::kernels
