// A captured op must not run, but the program needs its results' shapes. So its CPU kernel runs on
// zeros, which gives exactly the layouts of a real run. The few kernels that refuse zeros, such as
// an integer division, are left to their Meta kernels. In a dry run, all are.

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "device/allocator.h"
#include "device/dry/contents.h"
#include "device/dry/shapes.h"
#include "device/op.h"
#include "device/tensor_twins.h"

namespace manyrank::pytorch {
namespace {

torch::jit::Stack with_twins(torch::jit::Stack arguments, TensorTwins& twins,
                             c10::DeviceType device) {
  for (c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) value = c10::Device(device);
    map_tensors(value, [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.is_cuda() ? twins.of(tensor) : tensor;
    });
  }
  return arguments;
}

// Gives an out= argument the shape that the kernel has given to its twin.
void resize_like(const at::Tensor& tensor, const at::Tensor& twin) {
  if (tensor.sizes() == twin.sizes() && tensor.strides() == twin.strides()) return;
  const std::size_t needed = at::detail::computeStorageNbytes(
      twin.sizes(), twin.strides(), twin.itemsize(), twin.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                      twin.storage_offset());
}

class Rehearsal {
 public:
  Rehearsal(const TensorOp& op, const torch::jit::Stack& arguments)
      : op_(op), arguments_(arguments) {}

  CapturedResults run() {
    torch::jit::Stack results = dry::is_on() ? run_without_values() : run_on_zeros();
    for (const HostAliases::Argument& argument : op_.aliases.arguments()) {
      if (argument.is_mutable) resize_like(argument.device, twins_.of(argument.device));
    }
    return on_device(std::move(results));
  }

 private:
  torch::jit::Stack run_on_zeros() {
    torch::jit::Stack results = with_twins(arguments_, twins_, c10::kCPU);
    try {
      // In malloc's heap, the graph's records would split each freed result, and none be reused.
      const DivertCpuAllocations divert(static_cast<c10::DeviceIndex>(op_.stream.device));
      run_host_kernel(op_, results);
    } catch (const std::exception&) {
      if (!run_meta_kernel(results)) throw;
    }
    return results;
  }

  torch::jit::Stack run_without_values() {
    for (const HostAliases::Argument& argument : op_.aliases.arguments()) {
      twins_.add(argument.device, argument.host);
    }
    torch::jit::Stack results(op_.arguments.begin(), op_.arguments.end());
    dry::make_results(op_, results, [](std::size_t) { return c10::DataPtr(nullptr, c10::kCPU); });
    return results;
  }

  // False if it refuses the arguments too, or if there is none.
  bool run_meta_kernel(torch::jit::Stack& results) {
    twins_ = meta_twins();
    results = with_twins(arguments_, twins_, c10::kMeta);
    if (op_.generator_argument) results[*op_.generator_argument] = c10::IValue();
    const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
    try {
      op_.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
    } catch (const std::exception&) {
      return false;
    }
    return true;
  }

  [[nodiscard]] CapturedResults on_device(torch::jit::Stack results) const {
    const c10::DeviceGuard guard({c10::kCUDA, static_cast<c10::DeviceIndex>(op_.stream.device)});
    std::vector<const c10::StorageImpl*> fresh;
    TensorTwins back = twins_.inverse(c10::DispatchKey::CUDA, [&](const c10::Storage& host) {
      fresh.push_back(host.unsafeGetStorageImpl());
      return c10::Storage(c10::Storage::use_byte_size_t(), host.nbytes(), device_allocator(),
                          /*resizable=*/true);
    });
    std::vector<at::Tensor> destinations;
    for (c10::IValue& result : results) {
      map_tensors(result, [&](const at::Tensor& host) {
        at::Tensor& destination = destinations.emplace_back();
        if (!host.defined() || op_.returns_cpu_tensors) return host;
        require_dense(host, op_.handle.schema().name());
        at::Tensor tensor = back.of(host);
        if (std::ranges::count(fresh, host.storage().unsafeGetStorageImpl()) != 0) {
          destination = tensor;
        }
        return tensor;
      });
    }
    return {std::move(results), std::move(destinations)};
  }

  const TensorOp& op_;
  const torch::jit::Stack& arguments_;
  TensorTwins twins_ = zero_twins();
};

}  // namespace

std::optional<torch::jit::Stack> results_in_place(const c10::FunctionSchema& schema,
                                                  const torch::jit::Stack& arguments) {
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return std::nullopt;
  if (schema.returns().empty()) return torch::jit::Stack();
  const c10::AliasInfo* const result = schema.returns().front().alias_info();
  if (schema.returns().size() != 1 || result == nullptr || !result->isWrite()) return std::nullopt;
  const c10::AliasInfo* const self = schema.arguments().front().alias_info();
  if (self == nullptr || !(*self == *result)) return std::nullopt;
  return torch::jit::Stack{arguments.front()};
}

// Only a rehearsal tells how far a random op advances its generator.
CapturedResults rehearse_op(const TensorOp& op, const torch::jit::Stack& arguments) {
  auto results = results_in_place(op.handle.schema(), arguments);
  if (results && !op.generator_argument && !op.handle.hasTag(at::Tag::inplace_view))
    return {std::move(*results)};
  return Rehearsal(op, arguments).run();
}

}  // namespace manyrank::pytorch
