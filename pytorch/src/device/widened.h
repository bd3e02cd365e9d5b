#pragma once

#include "device/op.h"

namespace manyrank::pytorch {

// A HostKernel for products and convolutions. On 16-bit floats it widens the operands, accumulates
// in float32 and rounds once, as tensor cores do. The CPU's own kernels for those types round
// partial sums on some machines, and are many times slower on most.
void run_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::DeviceIndex device);

// A HostKernel for norms, which sums long ones in float64. The CPU's kernel adds term after term in
// float32, and so loses a thousandth of the norm of 30 million elements.
void run_norm(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::DeviceIndex device);

// The types that an op's CUDA kernel takes and its CPU kernel lacks. An op has one entry at most.
const OpTable<TypeSet>& types_to_widen();
// Runs the op's CPU kernel. If it works on one of these types, that is in a wider type, and the
// results are rounded once.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack, TypeSet lacking);

// Tensor::to, but several times faster for 8-bit floats.
at::Tensor as_float32(const at::Tensor& tensor);
// Copies a result to an out= argument, which it resizes at need and returns.
at::Tensor store_in(const at::Tensor& out, const at::Tensor& result);

}  // namespace manyrank::pytorch
