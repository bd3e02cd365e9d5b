#pragma once

// Names the pattern of a mismatch, where it is plain.

#include "difference.h"

namespace manyrank::parity {

struct Hint {
  std::string text;        // empty if there is no pattern
  bool is_scale = false;   // each rank's values are a multiple of the reference's
  bool is_damage = false;  // values have been moved or lost, not computed otherwise
};

// `ranks` is the size of the whole job.
Hint find_pattern(const Key& key, const Placement& run, const Values& values,
                  const Values& reference, const Tolerance& tolerance, int ranks);

// For a parameter whose gradient was right.
Hint find_update_pattern(const Values& after, const Values& reference, const Values& before,
                         int ranks);

// The offset of the first element that is off by more than `limit`, or else of the worst.
std::int64_t first_beyond(const Values& values, const Values& reference, double limit);

}  // namespace manyrank::parity
