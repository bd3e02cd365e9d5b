#pragma once

#include <pybind11/pybind11.h>

namespace manyrank::pytorch {

// The allocator's accounts, and dry runs.
void bind_memory(pybind11::module_& module);

}  // namespace manyrank::pytorch
