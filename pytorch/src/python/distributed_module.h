#pragma once

#include <pybind11/pybind11.h>

namespace manyrank::pytorch {

// The NCCL backend, its flight recorder, and the channels of the stand-ins.
void bind_distributed(pybind11::module_& module);

}  // namespace manyrank::pytorch
