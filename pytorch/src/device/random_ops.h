#pragma once

#include <map>
#include <string>

#include "device/op.h"

namespace manyrank::pytorch {

// The kernels that draw an H100's numbers, by the names of their ops without "aten::".
std::map<std::string, HostKernel> random_kernels();

}  // namespace manyrank::pytorch
