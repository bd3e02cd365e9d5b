#pragma once

#include <array>
#include <cstdint>

#include "device/op.h"

namespace manyrank::pytorch {

inline constexpr std::array kOtherLayouts{
    c10::DispatchKey::SparseCUDA, c10::DispatchKey::SparseCsrCUDA,
    c10::DispatchKey::NestedTensorCUDA, c10::DispatchKey::QuantizedCUDA};

enum class Route : std::uint8_t {
  host,    // planned and run as a TensorOp
  direct,  // the CPU entry takes device tensors as they are: a view, or a composite of other ops
  lists,   // a foreach op: host if its tensors are floats of one device, and otherwise direct
  resize,  // direct, once the storage is large enough
  record,  // is record_stream
  refuse,  // there is no way to run it
};

// Overriding a CUDA build's kernels is the point, so the dispatcher's warning is dropped.
class WithoutWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// Over any kernel that the op has, for the rest of the process.
void register_kernel(const c10::OperatorName& op, c10::DispatchKey key, c10::KernelFunction kernel);

// Registers a CUDA kernel for the op, over any that it has.
// A fallback would not do: it loses to real CUDA kernels and to composite wrappers.
void route_op(const c10::OperatorName& op, Route route, OpTraits traits);

// Replaces the kernel that a CUDA build has for sparse, nested or quantized tensors by an error.
void refuse_op(const c10::OperatorName& op, c10::DispatchKey key);

}  // namespace manyrank::pytorch
