#pragma once

// ProcessGroupNCCL gives NCCL a tensor's address and count, and in some calls checks no strides.
// This tells the engine how the elements lie there, or reports that they lie elsewhere.

#include <string>

#include "distributed/calls.h"

namespace manyrank::pytorch {

// Whether both are dense, and keep their elements in the same order.
bool have_one_layout(const at::Tensor& a, const at::Tensor& b);

// The call with these tensors as its buffers, and their layouts. A side that has a block for each
// rank is one tensor of `ranks` blocks, or a tensor for each. Reports a tensor that NCCL cannot
// use.
fakecomm::Call with_tensors(fakecomm::Call call, c10::ArrayRef<at::Tensor> in,
                            c10::ArrayRef<at::Tensor> out, int ranks = 1);

// Ends the job with an invalid-buffer finding at the caller's line. `role` is like "an input".
[[noreturn]] void report_tensor(const fakecomm::Call& call, const char* role,
                                const at::Tensor& tensor, std::string problem, std::string advice);

}  // namespace manyrank::pytorch
