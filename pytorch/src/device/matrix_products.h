#pragma once

// HostKernels for the products that PyTorch has mainly for GPUs. Each checks its arguments as CUDA
// does on an H100, widens the operands, accumulates and rounds once.

#include "device/op.h"

namespace manyrank::pytorch {

// _scaled_mm and _scaled_mm_v2, with and without out=.
void run_scaled_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                   c10::DeviceIndex device);
void run_int_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::DeviceIndex device);
void run_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                    c10::DeviceIndex device);
// _scaled_grouped_mm and _scaled_grouped_mm_v2.
void run_scaled_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           c10::DeviceIndex device);

}  // namespace manyrank::pytorch
