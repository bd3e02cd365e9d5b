#include <ATen/Context.h>

#include <algorithm>
#include <array>

#include "device/matrix_products.h"
#include "device/widened.h"

namespace manyrank::pytorch {
namespace {

constexpr std::int64_t kScaleBlock = 128;
constexpr TypeSet kEightBitFloats{at::kFloat8_e4m3fn, at::kFloat8_e5m2};
constexpr const char* kScalings =
    "Invalid scaling configuration. On compute capability 9.0, the scales are float32, and both "
    "are single numbers, or both are contiguous with shapes (M, 1) and (1, N), or they are for "
    "blocks of 1x128 on both sides or of 128x128 on one. ";

// The numbers are those of torch.nn.functional.ScalingType.
enum class Scaling : std::uint8_t { tensor = 0, rows = 1, strips = 4, squares = 5 };

constexpr std::array<std::pair<Scaling, Scaling>, 5> kScalingPairs{
    {{Scaling::tensor, Scaling::tensor},
     {Scaling::rows, Scaling::rows},
     {Scaling::squares, Scaling::strips},
     {Scaling::strips, Scaling::squares},
     {Scaling::strips, Scaling::strips}}};

std::int64_t blocks_in(std::int64_t size) { return (size + kScaleBlock - 1) / kScaleBlock; }

bool has_layout(const at::Tensor& scale, std::array<std::int64_t, 2> sizes,
                std::array<std::int64_t, 2> strides) {
  const auto fits = [&](int dim) {
    return scale.size(dim) == sizes.at(dim) &&
           (sizes.at(dim) <= 1 || scale.stride(dim) == strides.at(dim));
  };
  return scale.dim() == 2 && fits(0) && fits(1);
}

// An operand and its scale. The right one is transposed, so that both are summed along their rows.
struct Factor {
  at::Tensor matrix;
  at::Tensor scale;
  Scaling scaling{};

  // The second form of the op transposes the scales of squares, and pads them to 16 bytes.
  [[nodiscard]] bool fits(bool is_second_form) const {
    if (scale.scalar_type() != at::kFloat) return false;
    const std::int64_t rows = matrix.size(0);
    const std::int64_t depth = blocks_in(matrix.size(1));
    if (scaling == Scaling::tensor) return scale.numel() == 1;
    if (scaling == Scaling::rows) return has_layout(scale, {rows, 1}, {1, 1});
    if (scaling == Scaling::strips) return has_layout(scale, {rows, depth}, {1, rows});
    const std::int64_t padded = (depth + 3) / 4 * 4;
    return is_second_form ? has_layout(scale, {padded, blocks_in(rows)}, {1, padded})
                          : has_layout(scale, {blocks_in(rows), depth}, {depth, 1});
  }

  [[nodiscard]] bool has_blocks() const {
    return scaling == Scaling::strips || scaling == Scaling::squares;
  }

  // The scale of each row, for one block of columns.
  [[nodiscard]] at::Tensor row_scales(std::int64_t block) const {
    if (scaling == Scaling::tensor) return scale.reshape({1});
    at::Tensor column = scale.select(1, block);
    if (scaling != Scaling::squares) return column;
    return column.repeat_interleave(kScaleBlock).narrow(0, 0, matrix.size(0));
  }
};

using Factors = std::pair<Factor, Factor>;

std::string describe_scales(const at::Tensor& left, const at::Tensor& right) {
  return c10::str("Got scale_a of ", left.scalar_type(), left.sizes(), " with strides ",
                  left.strides(), " and scale_b of ", right.scalar_type(), right.sizes(),
                  " with strides ", right.strides());
}

// The scales' shapes tell the scaling.
Factors factors_of_first_form(const OpArguments& given) {
  const at::Tensor left = given.tensor("scale_a");
  const at::Tensor right = given.tensor("scale_b");
  for (const auto& [of_left, of_right] : kScalingPairs) {
    Factors factors{{given.first(), left, of_left},
                    {given.tensor("mat2").t(), right.dim() == 2 ? right.t() : right, of_right}};
    if (factors.first.fits(false) && factors.second.fits(false)) return factors;
  }
  TORCH_CHECK(false, kScalings, describe_scales(left, right));
}

Factor factor_of_second_form(const OpArguments& given, const at::Tensor& matrix,
                             const std::string& side) {
  const std::vector<at::Tensor> scales = given["scale_" + side].toTensorVector();
  const std::vector<std::int64_t> recipes = given["recipe_" + side].toIntVector();
  TORCH_CHECK_VALUE(scales.size() == 1 && recipes.size() == 1, kScalings,
                    "Each side has one scale and one recipe.");
  return {matrix, scales.front(), static_cast<Scaling>(recipes.front())};
}

Factors factors_of_second_form(const OpArguments& given) {
  const std::vector<std::int64_t> dims = given["contraction_dim"].toIntVector();
  TORCH_CHECK_VALUE(dims.empty() || (dims.size() == 2 && dims[0] % 2 != 0 && dims[1] % 2 == 0),
                    "contraction_dim must be (1, 0), but got ", c10::IntArrayRef(dims));
  Factor left = factor_of_second_form(given, given.first(), "a");
  Factor right = factor_of_second_form(given, given.tensor("mat2").t(), "b");
  const std::string scales = describe_scales(left.scale, right.scale);
  if (right.scaling == Scaling::rows && right.scale.dim() == 2 && right.scale.size(0) == 1) {
    right.scale = right.scale.t();
  }
  TORCH_CHECK_VALUE(
      std::ranges::count(kScalingPairs, std::pair(left.scaling, right.scaling)) != 0 &&
          left.fits(true) && right.fits(true),
      kScalings, scales);
  for (Factor* const factor : {&left, &right}) {
    if (factor->scaling == Scaling::squares) factor->scale = factor->scale.t();
  }
  return {left, right};
}

void check_matrices(const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2, "mat1 and mat2 must be matrices");
  TORCH_CHECK(left.size(1) == right.size(0), "mat1 and mat2 shapes cannot be multiplied (",
              left.sizes(), " and ", right.sizes(), ")");
}

void check_eight_bit_operands(const at::Tensor& left, const at::Tensor& right) {
  check_matrices(left, right);
  TORCH_CHECK(
      kEightBitFloats.contains(left.scalar_type()) && kEightBitFloats.contains(right.scalar_type()),
      "Expected mat1 and mat2 to be Float8_e4m3fn or Float8_e5m2 on compute capability 9.0, got ",
      left.scalar_type(), " and ", right.scalar_type());
  TORCH_CHECK_VALUE(
      left.scalar_type() != at::kFloat8_e5m2 || right.scalar_type() != at::kFloat8_e5m2,
      "Multiplication of two Float8_e5m2 matrices is not supported");
  TORCH_CHECK(right.size(0) % 16 == 0 && right.size(1) % 16 == 0, "mat2 shape ", right.sizes(),
              " must be divisible by 16");
  // cuBLAS is given a row-major copy of a matrix that is in neither order.
  const auto is_by_columns = [](const at::Tensor& matrix) {
    return matrix.stride(0) == 1 && matrix.stride(1) >= matrix.size(0) && !matrix.is_contiguous();
  };
  TORCH_CHECK(
      left.numel() == 0 || right.numel() == 0 || (!is_by_columns(left) && is_by_columns(right)),
      "Only multiplication of row-major and column-major matrices is supported by cuBLASLt");
}

void check_result_and_bias(at::ScalarType type, const at::Tensor& bias, std::int64_t columns) {
  TORCH_CHECK(type == at::kFloat || kNarrowFloats.contains(type) || kEightBitFloats.contains(type),
              "cuBLASLt cannot give a scaled product as ", type);
  if (!bias.defined()) return;
  TORCH_CHECK(bias.numel() == columns, "Bias must be size ", columns, " but got ", bias.numel());
  TORCH_CHECK(type != at::kFloat, "Bias is not supported when out_dtype is set to Float32");
  TORCH_CHECK(kNarrowFloats.contains(bias.scalar_type()), "Bias must be BFloat16 or Half, but got ",
              bias.scalar_type());
  TORCH_CHECK(!kNarrowFloats.contains(type) || bias.scalar_type() == type, "Bias must be ", type,
              " to compute ", type, " output, but got ", bias.scalar_type());
}

// Scales apply to sums, so each block of columns is multiplied by itself.
at::Tensor scaled_product(const Factor& left, const Factor& right) {
  const at::Tensor wide_left = as_float32(left.matrix);
  const at::Tensor wide_right = as_float32(right.matrix).t();
  const std::int64_t depth = wide_left.size(1);
  if (depth == 0) return wide_left.mm(wide_right);
  const std::int64_t step = left.has_blocks() ? kScaleBlock : depth;
  at::Tensor sum;
  for (std::int64_t block = 0; block * step < depth; ++block) {
    const std::int64_t begin = block * step;
    const at::Tensor part =
        wide_left.slice(1, begin, begin + step).mm(wide_right.slice(0, begin, begin + step));
    part.mul_(left.row_scales(block).unsqueeze(1)).mul_(right.row_scales(block));
    sum = block == 0 ? part : sum.add_(part);
  }
  return sum;
}

// A result in 8 bits has a scale of its own, and saturates.
void fit_into_eight_bits(const at::Tensor& product, at::ScalarType type, const at::Tensor& scale) {
  if (scale.defined()) product.mul_(scale.reshape({}));
  const double largest = type == at::kFloat8_e4m3fn ? 448 : 57344;
  product.clamp_(-largest, largest);
}

// Without them, the CPU's kernel is a plain loop.
bool has_int8_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512vnni");  // NOLINT(readability-implicit-bool-conversion)
#else
  return false;
#endif
}

// Replaces the arguments on the stack.
void return_product(const OpArguments& given, torch::jit::Stack& stack, const at::Tensor& product,
                    at::ScalarType type) {
  const at::Tensor out = given.tensor("out");
  TORCH_CHECK(!out.defined() || out.scalar_type() == type, "Expected out to be ", type,
              ", but got ", out.scalar_type());
  torch::jit::drop(stack, given.all().size());
  stack.emplace_back(out.defined() ? store_in(out, product) : product.to(type));
}

}  // namespace

void run_scaled_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                   c10::DeviceIndex /*device*/) {
  const OpArguments given(op.schema(), stack);
  check_eight_bit_operands(given.first(), given.tensor("mat2"));
  const auto [left, right] =
      given["scale_a"].isTensor() ? factors_of_first_form(given) : factors_of_second_form(given);
  const at::Tensor out = given.tensor("out");
  const at::ScalarType type = given["out_dtype"].toOptional<at::ScalarType>().value_or(
      (out.defined() ? out : left.matrix).scalar_type());
  const at::Tensor bias = given.tensor("bias");
  check_result_and_bias(type, bias, right.matrix.size(0));
  const at::Tensor scale = given.tensor("scale_result");
  TORCH_CHECK(!scale.defined() || (scale.numel() == 1 && scale.scalar_type() == at::kFloat),
              "scale_result must be a float scalar");

  const at::Tensor product = scaled_product(left, right);
  if (bias.defined()) product.add_(bias.reshape({-1}).to(at::kFloat));
  if (kEightBitFloats.contains(type)) fit_into_eight_bits(product, type, scale);
  return_product(given, stack, product, type);
}

void run_int_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                c10::DeviceIndex /*device*/) {
  const OpArguments given(op.schema(), stack);
  const at::Tensor& left = given.first();
  const at::Tensor right = given.tensor("mat2");
  check_matrices(left, right);
  TORCH_CHECK(left.size(0) > 16, "self.size(0) needs to be greater than 16, but got ",
              left.size(0));
  TORCH_CHECK(right.numel() != 0 && right.size(0) % 8 == 0 && right.size(1) % 8 == 0,
              "Each size of mat2 needs to be greater than 0 and a multiple of 8, but got ",
              right.sizes());
  TORCH_CHECK(left.scalar_type() == at::kChar && right.scalar_type() == at::kChar,
              "expected scalar type Char but found ", left.scalar_type(), " and ",
              right.scalar_type());
  const at::Tensor out = given.tensor("out");
  TORCH_CHECK(
      !out.defined() || (out.is_contiguous() && out.sizes().equals({left.size(0), right.size(1)})),
      "Expected result to be contiguous, with the shape of the product");
  if (has_int8_instructions() && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn()) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }
  // Every sum is exact in float64. Through int64 it wraps around as 32-bit sums do.
  const at::Tensor product = left.to(at::kDouble).mm(right.to(at::kDouble)).to(at::kLong);
  return_product(given, stack, product, at::kInt);
}

}  // namespace manyrank::pytorch
