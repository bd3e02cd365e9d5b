#pragma once

// From tensors to calls, with ProcessGroupNCCL's argument checks and its exception types.

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "distributed/methods.h"
#include "manyrank/fakecomm/call.h"

namespace manyrank::pytorch {

using Tensors = std::vector<at::Tensor>;

const at::Tensor& only_tensor(const Tensors& tensors);
void require_cuda_and_dense(const at::Tensor& tensor);
// Contiguous in its own memory format, so channels_last passes.
void require_contiguous(const at::Tensor& tensor);
void require_same_type(const at::Tensor& output, const at::Tensor& input);

// nccl2 gives NCCL every tensor as it lies, so it takes less than the classic backend.
void require_fit_for_nccl2(const MethodCall& call);
// TORCH_NCCL_NAN_CHECK: an assertion on the current stream about the values that a rank gives.
void assert_no_nan(const MethodCall& call, int rank);

// A complex element counts as two real ones.
fakecomm::Buffer buffer_of(const at::Tensor& tensor);
std::vector<fakecomm::Buffer> buffers_of(c10::ArrayRef<at::Tensor> tensors);
// The blocks of a contiguous tensor along its first dimension; even ones if `sizes` is empty.
std::vector<fakecomm::Buffer> split_buffer(const at::Tensor& tensor,
                                           const std::vector<std::int64_t>& sizes, int ranks);
bool overlap(const at::Tensor& a, const at::Tensor& b);

// A call whose blocks are like `block`. The buffers are left to the caller.
fakecomm::Call call_for(fakecomm::Op op, const at::Tensor& block, std::int64_t peer = 0);
fakecomm::Call reduction_for(fakecomm::Op op, const at::Tensor& block, const c10d::ReduceOp& reduce,
                             std::int64_t root = 0);

// The device tensor that holds PREMUL_SUM's factor, or an undefined one.
at::Tensor factor_tensor(const c10d::ReduceOp& reduce);

}  // namespace manyrank::pytorch
