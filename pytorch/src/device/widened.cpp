#include "device/widened.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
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

at::ScalarType wider_than(at::ScalarType type) {
  if (type == at::kBool) return at::kByte;
  if (type == at::kComplexHalf) return at::kComplexFloat;
  return kNarrowFloats.contains(type) ? at::kFloat : at::kDouble;
}

// A real float16 and a complex one count as one type, since an op may take one and give the other.
at::ScalarType narrowed(at::ScalarType result, at::ScalarType narrow) {
  if (c10::toRealValueType(narrow) != at::kHalf) {
    return result == wider_than(narrow) ? narrow : result;
  }
  if (result == at::kComplexFloat) return at::kComplexHalf;
  return result == at::kFloat ? at::kHalf : result;
}

// The lacking type that the op would work on. If a wider operand or its dtype argument decides the
// type, the CPU kernel has the promotion or the error.
std::optional<at::ScalarType> lacking_type_of(const c10::FunctionSchema& schema,
                                              std::span<const c10::IValue> arguments,
                                              TypeSet lacking) {
  constexpr TypeSet kWide{at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};
  std::optional<at::ScalarType> found;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (!holds_tensor(arguments[index]) || schema.arguments()[index].is_out()) continue;
    const at::Tensor& tensor = arguments[index].toTensor();
    if (lacking.contains(tensor.scalar_type())) found = tensor.scalar_type();
    if (kWide.contains(tensor.scalar_type()) && tensor.dim() != 0) return std::nullopt;
  }
  if (!found) return std::nullopt;
  const c10::IValue asked = OpArguments(schema, arguments)["dtype"];
  return asked.isNone() || asked.toScalarType() == found ? found : std::nullopt;
}

void run_in_wider_type(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       at::ScalarType narrow) {
  struct Written {
    at::Tensor given;
    at::Tensor wide;
  };
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  c10::SmallVector<Written, 2> written;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = arguments[index];
    if (value.isInt() && schema.arguments()[index].name() == "dtype") value = wider_than(narrow);
    if (!holds_tensor(value)) continue;
    const at::Tensor tensor = value.toTensor();
    if (c10::toRealValueType(tensor.scalar_type()) == c10::toRealValueType(narrow)) {
      value = tensor.to(wider_than(tensor.scalar_type()));
    }
    if (schema.arguments()[index].alias_info() != nullptr) {
      written.push_back({tensor, value.toTensor()});
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);

  for (const auto& [given, wide] : written) store_in(given, wide);
  for (c10::IValue& result : std::span(stack).last(schema.returns().size())) {
    if (!holds_tensor(result)) continue;
    const at::Tensor wide = result.toTensor();
    const auto* const known = std::ranges::find_if(
        written, [&](const Written& argument) { return argument.wide.is_same(wide); });
    result = known != written.end() ? known->given : wide.to(narrowed(wide.scalar_type(), narrow));
  }
}

OpTable<TypeSet> make_types_to_widen() {
  OpTable<TypeSet> types;
  types.add(kNarrowFloats,
            "avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bicubic2d_aa "
            "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward multi_margin_loss "
            "multi_margin_loss_backward multilabel_margin_loss_forward "
            "multilabel_margin_loss_backward rrelu_with_noise rrelu_with_noise_ _standard_gamma "
            "_standard_gamma_grad _sample_dirichlet _fft_r2c");
  types.add({at::kComplexHalf},
            "acos acos_ acosh acosh_ asin asin_ asinh asinh_ atan atan_ atanh atanh_ cos cos_ cosh "
            "cosh_ sin sin_ sinh sinh_ tan tan_ tanh tanh_ tanh_backward sigmoid sigmoid_ "
            "sigmoid_backward exp exp_ log log_ sqrt sqrt_ rsqrt rsqrt_ div div_ pow pow_ lerp "
            "lerp_ logaddexp angle sum prod _fft_c2c _fft_c2r");
  types.add({at::kBool}, "abs");
  types.add({at::kBool, at::kComplexHalf}, "trace");
  types.add({at::kByte, at::kChar, at::kShort, at::kInt, at::kLong}, "histc");
  return types;
}

template <typename EightBits>
std::array<float, 256> values_by_bits() {
  std::array<float, 256> values{};
  for (std::size_t bits = 0; bits < values.size(); ++bits) {
    values.at(bits) = EightBits(static_cast<std::uint8_t>(bits), EightBits::from_bits());
  }
  return values;
}

}  // namespace

void run_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                 c10::DeviceIndex /*device*/) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  const std::optional<at::ScalarType> narrow = narrow_type_of(arguments);
  if (!narrow || (narrow == at::kBFloat16 && is_for_onednn(op.schema(), arguments))) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }
  run_in_wider_type(op, stack, *narrow);
}

void run_norm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
              c10::DeviceIndex /*device*/) {
  constexpr std::int64_t kMostInFloat32 = 4096;
  constexpr TypeSet kSummedInFloat32{at::kFloat, at::kHalf, at::kBFloat16};
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(stack).last(schema.arguments().size());
  const at::Tensor input = arguments.front().toTensor();
  const c10::IValue asked = OpArguments(schema, arguments)["dtype"];
  const at::ScalarType type = asked.isNone() ? input.scalar_type() : asked.toScalarType();
  const bool widens = input.numel() > kMostInFloat32 &&
                      kSummedInFloat32.contains(input.scalar_type()) &&
                      (type == input.scalar_type() || type == at::kFloat);
  if (widens) {
    arguments.front() = input.to(at::kDouble);
    if (const auto place = schema.argumentIndexWithName("dtype")) arguments[*place] = at::kDouble;
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (widens) stack.back() = stack.back().toTensor().to(type);
}

const OpTable<TypeSet>& types_to_widen() {
  static const auto* const types = new auto(make_types_to_widen());
  return *types;
}

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack, TypeSet lacking) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  const std::optional<at::ScalarType> narrow =
      lacking.empty() ? std::nullopt : lacking_type_of(op.schema(), arguments, lacking);
  if (!narrow) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  const at::DisableRecordFunctionGuard unobserved;
  run_in_wider_type(op, stack, *narrow);
}

at::Tensor as_float32(const at::Tensor& tensor) {
  static const std::array<float, 256> e4m3 = values_by_bits<c10::Float8_e4m3fn>();
  static const std::array<float, 256> e5m2 = values_by_bits<c10::Float8_e5m2>();
  const at::ScalarType type = tensor.scalar_type();
  if (type != at::kFloat8_e4m3fn && type != at::kFloat8_e5m2) return tensor.to(at::kFloat);
  const std::span<const float> values = type == at::kFloat8_e4m3fn ? e4m3 : e5m2;
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  at::Tensor wide =
      dense.new_empty_strided(dense.sizes(), dense.strides(), dense.options().dtype(at::kFloat));
  const auto* const bits = static_cast<const std::uint8_t*>(dense.const_data_ptr());
  std::transform(bits, bits + dense.numel(), wide.mutable_data_ptr<float>(),
                 [values](std::uint8_t one) { return values[one]; });
  return wide;
}

at::Tensor store_in(const at::Tensor& out, const at::Tensor& result) {
  if (out.sizes() != result.sizes()) out.resize_(result.sizes());
  out.copy_(result);
  return out;
}

}  // namespace manyrank::pytorch
