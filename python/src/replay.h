#pragma once

#include <pybind11/pybind11.h>

namespace manyrank {

// carry_out(), with which `manyrank conform --replay` computes a collective's outputs.
void bind_replay(pybind11::module_& module);

}  // namespace manyrank
