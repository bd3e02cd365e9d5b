#pragma once

#include "device/op.h"

namespace manyrank::pytorch::dry {

// The name of an op that stands for a kernel which Python would run itself. It computes nothing.
inline constexpr std::string_view kSkippedKernel = "manyrank::skipped_kernel";

// Takes the place of run_host_kernel() in a dry run. An op is computed if all its tensors are
// small. Otherwise its results only get their shapes, and a stand-in for their values.
void run_kernel(const TensorOp& op, torch::jit::Stack& stack);

// For a block that takes another's place. True if the bytes must be copied too.
bool pass_contents(const at::TensorBase& from, const at::TensorBase& to);

}  // namespace manyrank::pytorch::dry
