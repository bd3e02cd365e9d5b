#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "arithmetic.h"
#include "manyrank/kernels/reduce.h"

namespace manyrank::kernels {
namespace {

// Wider than double in range and precision, so that products of doubles split without loss and a
// value rounded to odd in it can be rounded again.
using Wide = long double;
static_assert(LDBL_MANT_DIG >= DBL_MANT_DIG + 2 && LDBL_MAX_EXP > 2 * DBL_MAX_EXP);

// A real number, held exactly as a sum of terms that grow and share no bits.
class Expansion {
 public:
  void add(Wide value) {
    std::size_t kept = 0;
    for (const Wide term : terms_) {
      const Wide sum = value + term;
      const Wide term_part = sum - value;
      const Wide error = (value - (sum - term_part)) + (term - term_part);
      if (error != 0) terms_[kept++] = error;
      value = sum;
    }
    terms_.resize(kept);
    if (value != 0) terms_.push_back(value);
  }
  void add_product(Wide a, Wide b) {
    const Wide product = a * b;
    add(std::fma(a, b, -product));
    add(product);
  }
  void multiply(Wide factor) {
    for (const Wide term : std::exchange(terms_, {})) add_product(term, factor);
  }
  [[nodiscard]] Wide estimate() const {
    Wide sum = 0;
    for (const Wide term : terms_) sum += term;
    return sum;
  }

  // The quotient, rounded to odd.
  [[nodiscard]] Wide divided_by(Wide divisor) const {
    const auto remainder = [&](Wide quotient) {
      Expansion rest = *this;
      rest.add_product(-quotient, divisor);
      return rest.estimate();
    };
    Wide quotient = estimate() / divisor;
    quotient += remainder(quotient) / divisor;
    return to_odd(quotient, remainder(quotient));
  }

  // `near`, or its neighbour on the side of `error` if that one's last bit is set.
  template <typename T>
  static T to_odd(T near, Wide error) {
    if (error == 0 || !std::isfinite(near)) return near;
    int exponent = 0;
    const T digits = std::ldexp(std::frexp(near, &exponent), std::numeric_limits<T>::digits);
    if (std::fmod(digits, T{2}) != 0) return near;
    const T infinity = std::numeric_limits<T>::infinity();
    return std::nextafter(near, error > 0 ? infinity : -infinity);
  }

 private:
  std::vector<Wide> terms_;
};

template <typename A>
auto exact_element(ReduceOp op, std::span<const Operand> operands, std::size_t index) {
  using Bits = typename A::Bits;
  Expansion exact;
  // Ordinary arithmetic gives the infinities, the NaNs and the sign of zero.
  Wide plain = op == ReduceOp::prod ? 1 : -0.0L;
  exact.add(plain);
  for (const Operand& operand : operands) {
    Bits bits;
    std::memcpy(&bits, operand.data + index * sizeof(Bits), sizeof(Bits));
    const Wide value = A::load(bits);
    const Wide scale = op == ReduceOp::premul_sum ? A::load(static_cast<Bits>(operand.scale)) : 1;
    plain = op == ReduceOp::prod ? plain * value : plain + value * scale;
    if (!std::isfinite(plain)) continue;
    if (op == ReduceOp::prod) {
      exact.multiply(value);
    } else {
      exact.add_product(value, scale);
    }
  }
  Wide result = plain;
  if (std::isfinite(plain)) {
    result = exact.divided_by(op == ReduceOp::avg ? operands.size() : 1);
    if (result == 0) result = plain == 0 ? plain : 0;
  }
  if constexpr (sizeof(Bits) <= 2) {
    // Narrow types are rounded once more, when they are stored.
    const auto narrowed = static_cast<double>(result);
    return Expansion::to_odd(narrowed, result - narrowed);
  } else {
    return static_cast<typename A::Value>(result);
  }
}

template <typename A>
void exact_range(ReduceOp op, std::span<const Operand> operands, std::byte* out,
                 std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    const typename A::Bits bits = A::store(exact_element<A>(op, operands, index));
    std::memcpy(out + index * sizeof(bits), &bits, sizeof(bits));
  }
}

}  // namespace

void reduce_exact(DataType type, ReduceOp op, std::span<const Operand> operands, std::byte* out,
                  std::size_t count) {
  if (op == ReduceOp::min || op == ReduceOp::max) return reduce(type, op, operands, out, count);
  switch (type) {
    case DataType::float16:
      return exact_range<Float16Arithmetic<Float16>>(op, operands, out, count);
    case DataType::float32:
      return exact_range<Float32Arithmetic>(op, operands, out, count);
    case DataType::float64:
      return exact_range<Float64Arithmetic>(op, operands, out, count);
    case DataType::bfloat16:
      return exact_range<Float16Arithmetic<Bfloat16>>(op, operands, out, count);
    case DataType::float8_e4m3:
      return exact_range<Float8Arithmetic<Float8E4m3>>(op, operands, out, count);
    case DataType::float8_e5m2:
      return exact_range<Float8Arithmetic<Float8E5m2>>(op, operands, out, count);
    default:
      return reduce(type, op, operands, out, count);
  }
}

}  // namespace manyrank::kernels
