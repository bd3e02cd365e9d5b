#pragma once

// What CUDA's kernels refuse and the CPU's take.

#include <functional>

#include "device/op_arguments.h"
#include "device/op_table.h"

namespace manyrank::pytorch {

// Throws what CUDA would. It gets the arguments as the program gave them, and reads no values.
using CudaCheck = std::function<void(const OpArguments&)>;

const OpTable<CudaCheck>& cuda_checks();

}  // namespace manyrank::pytorch
