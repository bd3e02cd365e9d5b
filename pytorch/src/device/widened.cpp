#include "device/widened.h"

#include <ATen/Context.h>

#include <span>

namespace manyrank::pytorch {
namespace {

bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// Nothing unless all tensors have one 16-bit type. The CPU kernel has the error for a mix.
std::optional<at::ScalarType> narrow_type_of(std::span<const c10::IValue> arguments) {
  std::optional<at::ScalarType> found;
  for (const c10::IValue& argument : arguments) {
    if (!holds_tensor(argument)) continue;
    const at::ScalarType type = argument.toTensor().scalar_type();
    if ((type != at::kHalf && type != at::kBFloat16) || found.value_or(type) != type) {
      return std::nullopt;
    }
    found = type;
  }
  return found;
}

bool has_bfloat16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");  // NOLINT(readability-implicit-bool-conversion)
#else
  return false;
#endif
}

// On such a CPU, oneDNN multiplies large matrices in the same way, in half the time.
bool is_for_onednn(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  constexpr std::int64_t kLeastProducts = std::int64_t{1} << 20U;
  const bool adds = schema.name() == "aten::addmm";
  if (!adds && schema.name() != "aten::mm") return false;
  const at::Tensor& left = arguments[adds ? 1 : 0].toTensor();
  const at::Tensor& right = arguments[adds ? 2 : 1].toTensor();
  return right.dim() == 2 && left.numel() * right.size(1) >= kLeastProducts &&
         has_bfloat16_instructions() && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
}

}  // namespace

void run_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::DeviceIndex /*device*/) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  const std::span<c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  const std::optional<at::ScalarType> narrow = narrow_type_of(arguments);
  if (!narrow || (narrow == at::kBFloat16 && is_for_onednn(schema, arguments))) {
    return op.redispatchBoxed(cpu, &stack);
  }

  at::Tensor target;  // of an op in place, or with out=
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (!holds_tensor(arguments[index])) continue;
    const at::Tensor tensor = arguments[index].toTensor();
    if (schema.arguments()[index].alias_info() != nullptr) target = tensor;
    arguments[index] = tensor.to(at::kFloat);
  }
  op.redispatchBoxed(cpu, &stack);

  for (c10::IValue& result : std::span(stack).last(schema.returns().size())) {
    if (!holds_tensor(result)) continue;
    const at::Tensor wide = result.toTensor();
    if (target.defined() && target.sizes() != wide.sizes()) target.resize_(wide.sizes());
    result = target.defined() ? target.copy_(wide) : wide.to(*narrow);
  }
}

}  // namespace manyrank::pytorch
