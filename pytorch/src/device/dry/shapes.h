#pragma once

#include "device/op.h"

namespace manyrank::pytorch::dry {

using AllocateBytes = c10::DataPtr (*)(std::size_t size);

// Whether an op is small enough for its CPU kernel to tell its shapes, if no Meta kernel does.
bool can_run_on_zeros(const std::vector<at::Tensor>& arguments);

// Takes the place of run_host_kernel(), and touches no bytes. The results have the shapes that the
// op's Meta kernel gives, and that kernel's errors are the op's. A generator advances as if the op
// had drawn.
void make_results(const TensorOp& op, torch::jit::Stack& stack, AllocateBytes allocate);

}  // namespace manyrank::pytorch::dry
