#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "device/host_call.h"

namespace manyrank::pytorch {

enum class Route : std::uint8_t {
  host,    // call_on_host
  direct,  // the CPU entry takes device tensors as they are: a view, or a composite of other ops
  resize,  // direct, once the storage is large enough
  ignore,  // nothing to do
  refuse,  // there is no way to run it
};

// Registers CUDA kernels for ops named like "aten::add.Tensor", over any that they have.
// A fallback would not do: it loses to real CUDA kernels and to composite wrappers.
void route_ops(const std::vector<std::string>& names, Route route, OpTraits traits);

// Replaces the kernels that a CUDA build has for sparse, nested and quantized tensors by an error.
void refuse_ops(const std::vector<std::string>& names, const std::string& dispatch_key);

}  // namespace manyrank::pytorch
