#include "device/kernels.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <list>

#include "device/allocator.h"
#include "device/install.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "manyrank's devices hold dense tensors only, so they cannot ",
                              "run ", op.operator_name(), " on sparse, nested or quantized ones");
}

void refuse_cuda_only(const c10::OperatorHandle& op) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "manyrank cannot run ", op.operator_name(),
                              ": its devices run CPU kernels, and this op has none. CUDA code, "
                              "from PyTorch or from an extension, needs a real GPU.");
}

// Grows the storage our way, so that the CPU's resize_ has only the shape left to change.
void make_room(const at::Tensor& tensor, const std::vector<std::int64_t>& sizes) {
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size <= 0; })) return;
  if (tensor.sizes() == c10::IntArrayRef(sizes)) return;
  const std::size_t needed =
      at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

// Other lists are left to the ops on each tensor, which have the rules of devices and types.
bool are_floats_of_one_device(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> device;
  const auto fits = [&](const c10::IValue& value) {
    if (!value.isTensor()) return true;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.is_cuda() || !tensor.is_floating_point()) return false;
    if (!device) device = tensor.device();
    return tensor.device() == device;
  };
  return std::ranges::all_of(arguments, [&](const c10::IValue& value) {
    return value.isTensorList() ? std::ranges::all_of(value.toListRef(), fits) : fits(value);
  });
}

// Autograd leaves this to the kernel of a foreach op, and the CPU's would see only aliases.
void bump_versions(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (schema.arguments()[index].alias_info() == nullptr) continue;
    for (const c10::IValue& written : arguments[index].toListRef()) {
      written.toTensor().unsafeGetTensorImpl()->bump_version();
    }
  }
}

class RoutedKernel final : public c10::OperatorKernel {
 public:
  RoutedKernel(Route route, OpTraits traits) : route_(route), traits_(std::move(traits)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    for (const CudaCheck& check : traits_.checks) check({op.schema(), *stack});
    if (route_ == Route::host) return run_or_capture_op(op, *stack, traits_);
    if (route_ == Route::refuse) return refuse_cuda_only(op);
    const std::size_t count = op.schema().arguments().size();
    const c10::IValue* const arguments = stack->data() + (stack->size() - count);
    if (route_ == Route::lists && are_floats_of_one_device({arguments, count})) {
      bump_versions(op.schema(), {arguments, count});
      return run_or_capture_op(op, *stack, traits_);
    }
    if (route_ == Route::record) {
      record_stream(arguments[0].toTensor().storage().data(), to_sim(arguments[1].toStream()));
      return torch::jit::drop(*stack, count);
    }

    c10::OptionalDeviceGuard guard;
    if (count != 0 && arguments[0].isTensor() && arguments[0].toTensor().is_cuda()) {
      guard.reset_device(arguments[0].toTensor().device());
    }
    if (route_ == Route::resize) make_room(arguments[0].toTensor(), arguments[1].toIntVector());
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

 private:
  Route route_;
  OpTraits traits_;
};

// For ops that are defined after the routing, such as a program's own.
void run_unrouted(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) refuse_cuda_only(op);
  static const auto* const plain = new OpTraits;
  run_or_capture_op(op, *stack, *plain);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(sizes, device_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

}  // namespace

void register_kernel(const c10::OperatorName& op, c10::DispatchKey key,
                     c10::KernelFunction kernel) {
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  const WithoutWarnings quiet;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op, key, std::move(kernel), std::nullopt, nullptr, "manyrank"));
}

void install_kernels() {
  const WithoutWarnings quiet;
  const auto library = [](const char* space, c10::DispatchKey key) {
    static auto* const libraries = new std::list<torch::Library>;
    return &libraries->emplace_back(torch::Library::IMPL, space, key, "manyrank", 0);
  };
  torch::Library* const aten = library("aten", c10::DispatchKey::CUDA);
  aten->impl("empty.memory_format", TORCH_FN(empty));
  aten->impl("empty_strided", TORCH_FN(empty_strided));
  library("_", c10::DispatchKey::CUDA)
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&run_unrouted>());
  for (const auto key : kOtherLayouts) {
    library("_", key)->fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
}

void route_op(const c10::OperatorName& op, Route route, OpTraits traits) {
  register_kernel(op, c10::DispatchKey::CUDA,
                  c10::KernelFunction::makeFromBoxedFunctor(
                      std::make_unique<RoutedKernel>(route, std::move(traits))));
}

void refuse_op(const c10::OperatorName& op, c10::DispatchKey key) {
  register_kernel(op, key, c10::KernelFunction::makeFromBoxedFunction<&refuse_layout>());
}

}  // namespace manyrank::pytorch
