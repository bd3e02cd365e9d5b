#include "difference.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace manyrank::parity {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Elementwise ops between the last perturbed sum and the tensor, such as scaling, clipping or an
// optimizer's formula. No rerun measures their roundings.
constexpr int kUnmeasuredOps = 8;

// Noise is itself a random draw. Over many elements its norm hardly varies, and three times the
// measured one is never reached. The fewer the elements, the luckier a rerun may have been.
double margin_for(double elements) { return 3 + 12 / std::max(elements, 1.0); }

// Of a number of roundings, relative to the value: their root mean square is half the worst case.
double rounding_error(DataType type, int roundings) {
  return unit_roundoff(type) / 2 * std::sqrt(roundings);
}

}  // namespace

double norm_of(const Values& values) {
  double squares = 0;
  for (const double value : values) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares);
}

double largest_of(const Values& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

Difference Difference::between(const Values& values, const Values& reference) {
  double squares = 0;
  double largest = 0;
  double product = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i]) != std::isfinite(reference[i])) {
      return {kInfinity, kInfinity, kInfinity};
    }
    if (!std::isfinite(values[i])) continue;
    const double gap = values[i] - reference[i];
    squares += gap * gap;
    largest = std::max(largest, std::abs(gap));
    product += gap * reference[i];
  }
  return {std::sqrt(squares), largest, product == 0 ? 0 : std::abs(product) / norm_of(reference)};
}

Tolerance Tolerance::for_sum(const Whole& reference, int ranks) {
  const double error = rounding_error(reference.type, ranks + kUnmeasuredOps);
  const double norm = error * norm_of(reference.values);
  return {{norm, 2 * error * largest_of(reference.values), norm}, reference.values.size()};
}

Tolerance Tolerance::for_update(const Whole& reference, const Values& before) {
  // An error e in the update tips the parameter's own rounding with probability e / spacing.
  const double error = rounding_error(reference.type, kUnmeasuredOps);
  const double epsilon = 2 * unit_roundoff(reference.type);
  double squares = 0;
  double largest = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const double slip = error * std::abs(reference.values[i] - before[i]);
    const double gap = std::max(slip, epsilon * std::abs(reference.values[i]));
    if (!std::isfinite(slip)) continue;
    squares += slip * gap;
    largest = std::max(largest, gap);
  }
  const double norm = std::sqrt(squares) + largest;
  return {{norm, largest, norm}, before.size()};
}

void Tolerance::widen(const Difference& noise) {
  noise_ = {std::max(noise_.norm, noise.norm), std::max(noise_.largest, noise.largest),
            std::max(noise_.along, noise.along)};
}

Difference Tolerance::allowed() const {
  const auto count = static_cast<double>(count_);
  const double margin = margin_for(count);
  // The last two are single draws, so the norm backs them up: noise that has no favourite
  // direction puts 1 / sqrt(count) of it along any one. Real noise has at least a few directions.
  const double share = noise_.norm / std::sqrt(std::clamp(count, 1.0, 4.0));
  return {margin * noise_.norm, 2 * margin * noise_.largest,
          margin * std::max(noise_.along, share)};
}

double Tolerance::used_by(const Difference& difference) const {
  const auto share = [](double used, double limit) {
    return used == 0 || std::isinf(limit) ? 0 : used / limit;
  };
  const Difference limit = allowed();
  return std::max({share(difference.norm, limit.norm), share(difference.largest, limit.largest),
                   share(difference.along, limit.along)});
}

}  // namespace manyrank::parity
