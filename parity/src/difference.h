#pragma once

// How far a tensor is from its reference, and how far rounding can take it.

#include "whole.h"

namespace manyrank::parity {

// Three views of one difference, each in the tensor's own units.
struct Difference {
  double norm = 0;     // sees an error that is spread out
  double largest = 0;  // sees one in a few elements
  double along = 0;    // the part parallel to the reference: sees a wrong scale under much noise

  // Infinite if one side is finite where the other is not.
  static Difference between(const Values& values, const Values& reference);
};

class Tolerance {
 public:
  // For a tensor that `ranks` ranks have summed, each rounding to its type.
  static Tolerance for_sum(const Whole& reference, int ranks);
  // For a parameter that an optimizer has moved, on all sides by the same gradient.
  static Tolerance for_update(const Whole& reference, const Values& before);

  // Takes in the result of a perturbed rerun.
  void widen(const Difference& noise);

  [[nodiscard]] Difference allowed() const;
  // The share of the tolerance that a difference uses. Above 1, it is no rounding.
  [[nodiscard]] double used_by(const Difference& difference) const;

 private:
  Tolerance(Difference floor, std::size_t count) : noise_(floor), count_(count) {}

  Difference noise_;
  std::size_t count_;
};

// Both skip what is not finite.
double norm_of(const Values& values);
double largest_of(const Values& values);

}  // namespace manyrank::parity
