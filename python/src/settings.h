#pragma once

#include <pybind11/pybind11.h>

namespace manyrank {

// The readers of sim/src/config/, and the values that they return.
void bind_settings(pybind11::module_& module);

}  // namespace manyrank
