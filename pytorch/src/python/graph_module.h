#pragma once

#include <pybind11/pybind11.h>

namespace manyrank::pytorch {

// Adds what manyrank.torch_compat.graphs builds on.
void bind_graphs(pybind11::module_& module);

}  // namespace manyrank::pytorch
