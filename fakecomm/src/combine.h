#pragma once

#include <span>

#include "manyrank/fakecomm/plan.h"
#include "manyrank/kernels/reduce.h"

namespace manyrank::fakecomm {

// See Plan::is_partly_fused. The pattern of fused elements repeats after this many bytes.
inline constexpr std::size_t kFusionPeriod = 960;

// Carries out one segment of a plan. `inputs` has each rank's whole block, and `out` takes the
// segment alone. A piece of a segment will do, if it begins a whole number of periods into that.
void combine(const Plan& plan, const Segment& segment, const Call& call,
             std::span<const kernels::Operand> inputs, std::byte* out);

}  // namespace manyrank::fakecomm
