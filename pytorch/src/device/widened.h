#pragma once

#include "device/op.h"

namespace manyrank::pytorch {

// A HostKernel for products and convolutions. On 16-bit floats it widens the operands, accumulates
// in float32 and rounds once, as tensor cores do. The CPU's own kernels for those types round
// partial sums on some machines, and are many times slower on most.
void run_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::DeviceIndex device);

}  // namespace manyrank::pytorch
