#pragma once

#include <pybind11/pybind11.h>

namespace manyrank {

// plan_group() and read_nccl_log() as plain values, which the tests compare with real NCCL's.
void bind_plans(pybind11::module_& module);

}  // namespace manyrank
