#pragma once

// The values of results that are not computed. The arguments are an op's, on the CPU.

#include "device/dry/contents.h"
#include "device/op.h"

namespace manyrank::pytorch::dry {

// Whether the op compares elements, or combines such results.
bool is_test(const TensorOp& op);

// What every element of the op's results reads as. That is 1, unless the op fills, copies, draws or
// tests. So `isnan(x).any()` is false, and `isfinite(x).all()` is true.
Contents stand_in_for(const TensorOp& op, std::span<const c10::IValue> arguments);

// Fills the positions that the op returns, so that row r takes r, r + 1 and so on, round the end.
void spread_choices(const TensorOp& op, std::span<const c10::IValue> arguments,
                    const at::Tensor& positions);
// Gives all bins of a histogram the same count, as nearly as they add up to `total`.
void spread_counts(const at::Tensor& bins, std::int64_t total);

}  // namespace manyrank::pytorch::dry
