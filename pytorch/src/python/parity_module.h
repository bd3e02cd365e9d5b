#pragma once

#include <pybind11/pybind11.h>

namespace manyrank::pytorch {

// The recorder, for manyrank.parity.
void bind_parity(pybind11::module_& module);

}  // namespace manyrank::pytorch
