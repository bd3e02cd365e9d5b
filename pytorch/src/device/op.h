#pragma once

// A tensor op on a virtual device, as a value. Planning one checks its arguments, and works out its
// stream and its bytes. That reads no device memory and queues nothing. Running it does the rest.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include "device/argument_use.h"
#include "device/cuda_checks.h"
#include "device/dry/argument_checks.h"
#include "device/dry/op_kinds.h"
#include "device/host_aliases.h"
#include "device/op_syncs.h"
#include "manyrank/sim/stream.h"

namespace manyrank::pytorch {

// Takes the place of an op's CPU kernel. It pops the arguments and pushes the results, all of which
// are on the CPU. `device` is the op's.
using HostKernel = void (*)(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                            c10::DeviceIndex device);

// How an op on the device differs from the plain rule: all tensors on one device, no host sync.
struct OpTraits {
  bool mixes_devices = false;  // may take tensors of several devices, and of the CPU
  bool copies = false;         // is copy_
  bool indexes = false;        // its index tensors may be on the CPU
  bool picks = false;  // uses part of self: (self, dim, index), (self, rows), (self, indices)
  bool checks_finite = false;     // is a loss scaler's check
  HostKernel kernel = nullptr;    // if any; a generator argument reaches it as a device generator
  std::vector<UseRule> uses;      // where they are not what the schema declares
  std::vector<CudaCheck> checks;  // made when the program calls it, and not at a graph's replay
  SyncTest syncs_if = nullptr;    // if the host may wait for it
  TypeSet widened_types;          // those that CUDA takes and the CPU kernel lacks
  dry::OpKind dry_kind{};
  std::vector<dry::ArgumentCheck> dry_checks;
};

// A use of a tensor that depends on whether a flag in device memory is nonzero.
struct FlaggedUse {
  at::Tensor flag;
  at::Tensor tensor;
  Use if_so{};
  Use otherwise{};
};

struct TensorOp {
  TensorOp(c10::OperatorHandle handle, const OpTraits& traits, sim::SiteId site)
      : handle(std::move(handle)), traits(&traits), site(site), aliases(site) {}

  c10::OperatorHandle handle;
  const OpTraits* traits;
  sim::SiteId site;

  sim::Stream stream;
  std::optional<sim::Stream> peer_stream;  // a copy between devices orders it with `stream`
  bool syncs = false;                      // the host waits for the stream

  // The bytes of its arguments. Those of new tensors are known only once it has run.
  c10::SmallVector<sim::Access, 6> accesses;
  // Bytes that depend on values, and so are learnt as it runs.
  std::vector<FlaggedUse> flagged_uses;
  std::optional<HostAliases::Argument> indexed;  // self, if indices choose the part that is used

  // For its CPU kernel.
  HostAliases aliases;
  c10::SmallVector<c10::IValue, 8> arguments;
  std::optional<std::size_t> generator_argument;
  bool takes_cpu_tensors = false;
  bool returns_cpu_tensors = false;

  // Set when a graph replays it: see CapturedResults.
  const std::vector<at::Tensor>* destinations = nullptr;
};

// What a captured op returns. A replay copies each new tensor to the place that it has here.
struct CapturedResults {
  torch::jit::Stack results;
  std::vector<at::Tensor> destinations;  // one for each tensor of the results; defined if it is new
};

// The keys that have done their work by the time that a kernel runs.
inline constexpr c10::DispatchKeySet kAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// What a device kernel does: plans the op, and runs it unless its stream captures a graph.
void run_or_capture_op(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                       const OpTraits& traits);

// Takes the op's arguments off the stack. The traits must outlive the result.
TensorOp plan_op(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                 const OpTraits& traits);
// Tells the context of the op, runs its CPU kernel, and pushes the results. This uses the op up.
void run_op(TensorOp&& op, torch::jit::Stack& stack);
// Only the CPU kernel, on the CPU arguments that are on the stack. It draws from the generator.
void run_host_kernel(const TensorOp& op, torch::jit::Stack& stack);
// Allocates the op's results, and reads and writes no device memory. The arguments are the
// device's.
CapturedResults rehearse_op(const TensorOp& op, const torch::jit::Stack& arguments);
// The results of an op that only changes its arguments in place, or nothing for any other op.
std::optional<torch::jit::Stack> results_in_place(const c10::FunctionSchema& schema,
                                                  const torch::jit::Stack& arguments);

}  // namespace manyrank::pytorch
