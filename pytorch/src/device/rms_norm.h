#pragma once

// HostKernels for the fused RMS norm, which PyTorch has for CUDA only. As there, each is one op
// that computes in float32 or wider, and rounds once.

#include "device/op.h"

namespace manyrank::pytorch {

void run_rms_norm(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::DeviceIndex device);
void run_rms_norm_backward(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           c10::DeviceIndex device);

}  // namespace manyrank::pytorch
