#include "minifloat.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace manyrank::kernels {
namespace {

int lowest_exponent(const Minifloat& format) { return 2 - (1 << (format.exponent_bits - 1)); }
int sign_bit(const Minifloat& format) { return 1 << (format.exponent_bits + format.fraction_bits); }

}  // namespace

double Minifloat::decode(std::uint16_t bits) const {
  const int magnitude = bits & (sign_bit(*this) - 1);
  const double sign = (bits & sign_bit(*this)) != 0 ? -1.0 : 1.0;
  if (magnitude > largest) {
    return magnitude == infinity ? sign * std::numeric_limits<double>::infinity()
                                 : std::numeric_limits<double>::quiet_NaN();
  }
  // Subnormals and the lowest binade share one step size, so both count as binade 0.
  const int binade = std::max((magnitude >> fraction_bits) - 1, 0);
  const int steps = magnitude - (binade << fraction_bits);
  return sign * std::ldexp(steps, lowest_exponent(*this) + binade - fraction_bits);
}

std::uint16_t Minifloat::encode(double value) const {
  if (std::isnan(value)) return nan;
  const int sign = std::signbit(value) ? sign_bit(*this) : 0;
  int magnitude = largest + 1;
  if (value == 0) {
    magnitude = 0;
  } else if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), lowest_exponent(*this));
    const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    magnitude = ((exponent - lowest_exponent(*this)) << fraction_bits) + static_cast<int>(steps);
  }
  if (magnitude > largest) magnitude = saturates ? largest : infinity;
  return static_cast<std::uint16_t>(sign | magnitude);
}

}  // namespace manyrank::kernels
