#pragma once

#include <span>

#include "manyrank/fakecomm/plan.h"
#include "manyrank/kernels/reduce.h"

namespace manyrank::fakecomm {

// Carries out one segment of a plan. `inputs` has each rank's whole block, and `out` takes the
// segment alone.
void combine(const Plan& plan, const Segment& segment, const Call& call,
             std::span<const kernels::Operand> inputs, std::byte* out);

}  // namespace manyrank::fakecomm
