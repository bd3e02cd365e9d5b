#include "device/rms_norm.h"

#include <limits>
#include <numeric>

namespace manyrank::pytorch {
namespace {

at::Tensor at_least_float32(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// The last dimensions, one for each size of the normalized shape.
std::vector<std::int64_t> normalized_dims(const c10::IValue& shape) {
  std::vector<std::int64_t> dims(shape.toListRef().size());
  std::iota(dims.begin(), dims.end(), -std::ssize(dims));
  return dims;
}

at::Tensor tensor_if_any(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

}  // namespace

// (input, normalized_shape, weight, eps) -> (output, the reciprocal of the root mean square)
void run_rms_norm(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack,
                  c10::DeviceIndex /*device*/) {
  const std::vector<c10::IValue> given = torch::jit::pop(stack, 4);
  TORCH_CHECK_NOT_IMPLEMENTED(!isIntegralType(given[0].toTensor().scalar_type(), true),
                              "rms_norm is not implemented for '",
                              given[0].toTensor().scalar_type(), "'");
  const at::Tensor input = at_least_float32(given[0].toTensor());
  const at::Tensor weight = tensor_if_any(given[2]);
  const double epsilon = given[3].toOptional<double>().value_or(
      input.scalar_type() == at::kFloat ? std::numeric_limits<float>::epsilon()
                                        : std::numeric_limits<double>::epsilon());
  const at::Tensor scale =
      input.mul(input).mean(normalized_dims(given[1]), /*keepdim=*/true).add_(epsilon).rsqrt_();
  const at::Tensor output = input.mul(scale);
  if (weight.defined()) output.mul_(weight);
  torch::jit::push(stack, output.to(given[0].toTensor().scalar_type()).contiguous(), scale);
}

// (gradient, input, normalized_shape, that reciprocal, weight, which of the two are wanted)
// -> (the input's gradient, the weight's)
void run_rms_norm_backward(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack,
                           c10::DeviceIndex /*device*/) {
  const std::vector<c10::IValue> given = torch::jit::pop(stack, 6);
  const at::Tensor& scale = given[3].toTensor();
  const at::Tensor unit = at_least_float32(given[1].toTensor()).mul(scale);
  const at::Tensor gradient = given[0].toTensor().to(unit.scalar_type());
  const at::Tensor weight = tensor_if_any(given[4]);
  const c10::List<bool> wanted = given[5].toBoolList();

  at::Tensor of_input;
  at::Tensor of_weight;
  if (wanted[0]) {
    const at::Tensor scaled = weight.defined() ? gradient.mul(weight) : gradient;
    const at::Tensor along = scaled.mul(unit).mean(normalized_dims(given[2]), /*keepdim=*/true);
    of_input = scaled.sub(unit.mul(along)).mul_(scale).to(given[1].toTensor().scalar_type());
  }
  if (wanted[1] && weight.defined()) {
    of_weight = gradient.mul(unit).sum_to_size(weight.sizes()).to(weight.scalar_type());
  }
  torch::jit::push(stack, of_input, of_weight);
}

}  // namespace manyrank::pytorch
