#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "device/argument_use.h"

namespace manyrank::pytorch {

// How an op on the device differs from the plain rule: all tensors on one device, no host sync.
struct OpTraits {
  bool mixes_devices = false;  // may take tensors of several devices, and of the CPU
  bool copies = false;         // is copy_, which syncs when it blocks on the host
  bool indexes = false;        // its index tensors may be on the CPU, and a mask syncs
  bool syncs = false;          // the host needs a result
  bool floats_only = false;    // the CPU kernel takes integers, but CUDA's does not
  bool picks = false;  // uses part of self: (self, dim, index), (self, rows), (self, indices)
  bool checks_finite = false;  // is a loss scaler's check
  std::vector<UseRule> uses;   // where they are not what the schema declares
};

// Runs an op on device tensors with its CPU kernel, on CPU tensors over the same bytes.
// Tells the context which bytes the op reads and writes.
void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, const OpTraits& traits);

}  // namespace manyrank::pytorch
