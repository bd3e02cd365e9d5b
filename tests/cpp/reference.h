#pragma once

// NCCL's arithmetic a second time, sharing no code with kernels/. Narrow floats are rounded by
// searching a table of all their values, after exact arithmetic in long double.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <random>
#include <vector>

#include "manyrank/kernels/types.h"

namespace reference {

using manyrank::kernels::DataType;
using manyrank::kernels::ReduceOp;
using Bits = std::uint64_t;

inline const std::vector<DataType> kAllTypes{
    DataType::int8,    DataType::uint8,    DataType::int32,       DataType::uint32,
    DataType::int64,   DataType::uint64,   DataType::float16,     DataType::float32,
    DataType::float64, DataType::bfloat16, DataType::float8_e4m3, DataType::float8_e5m2};
inline const std::vector<ReduceOp> kAllOps{ReduceOp::sum, ReduceOp::prod, ReduceOp::max,
                                           ReduceOp::min, ReduceOp::avg,  ReduceOp::premul_sum};

class Table {
 public:
  Table(int exponent_bits, int fraction_bits, bool has_infinity, bool saturates)
      : sign_(Bits{1} << (exponent_bits + fraction_bits)),
        has_infinity_(has_infinity),
        saturates_(saturates) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const Bits finite = has_infinity ? sign_ - (Bits{1} << fraction_bits) : sign_ - 1;
    for (Bits bits = 0; bits <= finite; ++bits) {  // one more, to round towards on overflow
      const auto exponent = static_cast<int>(bits >> fraction_bits);
      const long double fraction =
          std::ldexp(1.0L * (bits % (1U << fraction_bits)), -fraction_bits);
      values_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                      : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  [[nodiscard]] long double value(Bits bits) const {
    const Bits magnitude = bits % sign_;
    const Bits beyond = values_.size() - 1;
    long double result = NAN;
    if (magnitude < beyond) result = values_[magnitude];
    if (magnitude == beyond && has_infinity_) result = INFINITY;
    return bits >= sign_ ? -result : result;
  }

  // The value nearest to a + b. The sum may be inexact, but it can only be a false tie if one
  // term vanished in it, and then that term decides.
  [[nodiscard]] Bits nearest(long double a, long double b = -0.0L) const {
    const long double sum = a + b;
    if (std::isnan(sum)) return sign_ - 1;
    const long double magnitude = std::abs(sum);
    Bits index = std::ranges::lower_bound(values_, magnitude) - values_.begin();
    if (index > 0 && index < values_.size()) {
      const long double middle = (values_[index - 1] + values_[index]) / 2;
      const long double lost = std::abs(a) > std::abs(b) ? b - (sum - a) : a - (sum - b);
      const long double outward = sum < 0 ? -lost : lost;
      const bool tie_goes_down = outward == 0 ? index % 2 == 1 : outward < 0;
      if (magnitude < middle || (magnitude == middle && tie_goes_down)) --index;
    }
    index = std::min<Bits>(index, values_.size() - (saturates_ ? 2 : 1));
    return index + (std::signbit(sum) ? sign_ : 0);
  }

 private:
  Bits sign_;
  bool has_infinity_;
  bool saturates_;
  std::vector<long double> values_;
};

inline const Table& table_of(DataType type) {
  static const std::map<DataType, Table> tables{{DataType::float16, {5, 10, true, false}},
                                                {DataType::bfloat16, {8, 7, true, false}},
                                                {DataType::float8_e4m3, {4, 3, false, true}},
                                                {DataType::float8_e5m2, {5, 2, true, true}}};
  return tables.at(type);
}

// One hop: the result of combining a rank's element with what has arrived.
class Hop {
 public:
  explicit Hop(DataType type)
      : type_(type),
        shift_(64 - 8 * size_of(type)),
        table_(is_floating(type) && size_of(type) <= 2 ? &table_of(type) : nullptr) {}

  [[nodiscard]] Bits of(double number) const {
    if (type_ == DataType::float64) return bits(number);
    const auto single = static_cast<float>(number);
    return table_ != nullptr ? table_->nearest(single) : bits(single);
  }

  [[nodiscard]] Bits combine(ReduceOp op, Bits x, Bits arrived) const {
    if (op == ReduceOp::prod) return multiply(x, arrived);
    if (op == ReduceOp::min || op == ReduceOp::max) return extreme(op == ReduceOp::min, x, arrived);
    if (type_ == DataType::float32) return bits(as<float>(x) + as<float>(arrived));
    if (type_ == DataType::float64) return bits(as<double>(x) + as<double>(arrived));
    return table_ != nullptr ? round(table_->value(x), table_->value(arrived)) : wrap(x + arrived);
  }

  [[nodiscard]] Bits multiply(Bits a, Bits b) const {
    if (type_ == DataType::float32) return bits(as<float>(a) * as<float>(b));
    if (type_ == DataType::float64) return bits(as<double>(a) * as<double>(b));
    return table_ != nullptr ? round(table_->value(a) * table_->value(b), -0.0L) : wrap(a * b);
  }

  [[nodiscard]] Bits scale_and_add(Bits x, Bits scale, Bits arrived) const {
    if (type_ == DataType::float32) {
      return bits(std::fma(as<float>(x), as<float>(scale), as<float>(arrived)));
    }
    if (type_ == DataType::float64) {
      return bits(std::fma(as<double>(x), as<double>(scale), as<double>(arrived)));
    }
    if (size_of(type_) != 2) return combine(ReduceOp::sum, multiply(x, scale), arrived);
    return round(table_->value(x) * table_->value(scale), table_->value(arrived));
  }

  [[nodiscard]] Bits divide(Bits sum, int ranks) const {
    return is_signed() ? wrap(static_cast<Bits>(widen(sum) / ranks)) : sum / ranks;
  }

 private:
  template <typename T>
  static T as(Bits bits) {
    T value;
    std::memcpy(&value, &bits, sizeof(T));
    return value;
  }
  static Bits bits(float v) { return std::isnan(v) ? 0x7FFFFFFF : std::bit_cast<std::uint32_t>(v); }
  static Bits bits(double v) { return std::isnan(v) ? 0xFFF8ULL << 48U : std::bit_cast<Bits>(v); }

  [[nodiscard]] bool is_signed() const { return static_cast<int>(type_) % 2 == 0; }
  [[nodiscard]] Bits wrap(Bits bits) const { return bits << shift_ >> shift_; }
  [[nodiscard]] std::int64_t widen(Bits bits) const {
    return static_cast<std::int64_t>(bits << shift_) >> shift_;
  }
  [[nodiscard]] long double value(Bits x) const {
    if (table_ != nullptr) return table_->value(x);
    return type_ == DataType::float32 ? as<float>(x) : as<double>(x);
  }
  [[nodiscard]] Bits round(long double a, long double b) const {
    if (size_of(type_) == 2) return table_->nearest(a, b);
    const Table& half = table_of(DataType::float16);
    return table_->nearest(half.value(half.nearest(a, b)));
  }

  [[nodiscard]] Bits extreme(bool lowest, Bits a, Bits b) const {
    if (!is_floating(type_)) return (is_signed() ? widen(a) < widen(b) : a < b) == lowest ? a : b;
    const long double x = value(a);
    const long double y = value(b);
    const bool less = x < y || (x == y && std::signbit(x));
    const long double chosen = std::isnan(y) || (!std::isnan(x) && less == lowest) ? x : y;
    return table_ != nullptr ? table_->nearest(chosen) : of(static_cast<double>(chosen));
  }

  DataType type_;
  std::size_t shift_;
  const Table* table_;
};

// An element's journey, one hop at a time.
class Traveller {
 public:
  Traveller(DataType type, ReduceOp op, int ranks)
      : hop_(type), op_(op), ranks_(ranks), averages_(op == ReduceOp::avg && is_floating(type)) {
    if (averages_) reciprocal_ = hop_.of(1.0 / ranks);
  }

  [[nodiscard]] Bits depart(Bits x, Bits scale) const {
    return scales() ? hop_.multiply(x, averages_ ? reciprocal_ : scale) : x;
  }
  [[nodiscard]] Bits visit(Bits x, Bits scale, Bits arrived) const {
    return scales() ? hop_.scale_and_add(x, averages_ ? reciprocal_ : scale, arrived)
                    : hop_.combine(op_, x, arrived);
  }
  [[nodiscard]] Bits land(Bits total) const {
    return op_ == ReduceOp::avg && !averages_ ? hop_.divide(total, ranks_) : total;
  }

 private:
  [[nodiscard]] bool scales() const { return averages_ || op_ == ReduceOp::premul_sum; }

  Hop hop_;
  ReduceOp op_;
  int ranks_;
  bool averages_;
  Bits reciprocal_ = 0;
};

// Floats of like size, whose sums depend on their order; with `wild`, any bit pattern.
inline std::vector<Bits> random_elements(DataType type, std::size_t count, std::mt19937_64& random,
                                         bool wild) {
  const Hop hop(type);
  std::uniform_real_distribution<double> tame(-2, 2);
  const std::vector<double> special{0.0, -0.0, INFINITY, -INFINITY, NAN, 1.0};
  std::vector<Bits> elements(count);
  for (Bits& element : elements) {
    element = random() >> (64 - 8 * size_of(type));
    if (!is_floating(type)) continue;
    if (!wild) element = hop.of(tame(random));
    if (wild && random() % 32 == 0) element = hop.of(special[random() % special.size()]);
  }
  return elements;
}

inline void pack(DataType type, const std::vector<Bits>& elements, std::byte* to) {
  const std::size_t width = size_of(type);
  for (std::size_t i = 0; i < elements.size(); ++i)
    std::memcpy(to + i * width, &elements[i], width);
}

inline std::vector<Bits> unpack(DataType type, const std::byte* from, std::size_t count) {
  const std::size_t width = size_of(type);
  std::vector<Bits> elements(count);
  for (std::size_t i = 0; i < count; ++i) std::memcpy(&elements[i], from + i * width, width);
  return elements;
}

}  // namespace reference
