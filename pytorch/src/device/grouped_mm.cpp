// Many products in one op, as a mixture of experts makes them. An operand with three dimensions has
// a matrix for each group. One with two is cut into groups at the offsets.

#include <algorithm>

#include "device/matrix_products.h"
#include "device/runtime.h"
#include "device/widened.h"
#include "manyrank/sim/device_memory.h"

namespace manyrank::pytorch {
namespace {

// A GPU's copy engine needs this of addresses and strides.
constexpr std::int64_t kGroupAlignment = 16;

bool is_aligned_count(std::int64_t elements, const at::Tensor& tensor) {
  return elements * tensor.element_size() % kGroupAlignment == 0;
}

// Throws unless the matrices are in one of the two orders, and aligned.
bool is_column_major(const at::Tensor& operand) {
  TORCH_CHECK(operand.dim() == 2 || operand.dim() == 3, "mat_a and mat_b have to be 2 or 3d");
  TORCH_CHECK(reinterpret_cast<std::uintptr_t>(operand.const_data_ptr()) % kGroupAlignment == 0,
              "expected data_ptr to be aligned to 16 bytes");
  const auto runs_along = [&](int dim, int other) {
    return operand.stride(dim) == 1 &&
           operand.stride(other) >= std::max<std::int64_t>(1, operand.size(dim));
  };
  const bool by_columns = runs_along(-2, -1);
  TORCH_CHECK(by_columns || runs_along(-1, -2), "Invalid strides/sizes, got ", operand.strides(),
              " for strides and ", operand.sizes(), " for sizes");
  TORCH_CHECK(is_aligned_count(operand.stride(by_columns ? -1 : -2), operand),
              "strides should be multiple of 16 bytes, got ", operand.strides());
  return by_columns;
}

struct GroupSpan {
  std::int64_t index = 0;
  std::int64_t begin = 0;
  std::int64_t size = 0;
};

// One side of the products.
struct GroupedOperand {
  at::Tensor matrices;
  at::Tensor scales;  // if any: one for each row on the left, and for each column on the right
  int outer_dim;      // the one that is not summed over: -2 on the left, and -1 on the right
  bool by_columns = is_column_major(matrices);
  bool is_cut_in_depth = false;  // both sides have two dimensions

  [[nodiscard]] bool is_cut() const { return matrices.dim() == 2; }
  [[nodiscard]] std::int64_t outer_size() const { return matrices.size(outer_dim); }
  [[nodiscard]] int cut_dim() const { return is_cut_in_depth ? -3 - outer_dim : outer_dim; }
  // Then the offsets decide whether a group's address is aligned.
  [[nodiscard]] bool is_cut_along_memory() const {
    return is_cut() && cut_dim() == (by_columns ? -2 : -1);
  }

  [[nodiscard]] at::Tensor matrix_of(const GroupSpan& group) const {
    if (!is_cut()) return matrices[group.index];
    TORCH_CHECK(group.begin + group.size <= matrices.size(cut_dim()),
                "CUDA error: device-side assert triggered: the offset ", group.begin + group.size,
                " is past the end of a matrix of shape ", matrices.sizes());
    return matrices.narrow(cut_dim(), group.begin, group.size);
  }

  [[nodiscard]] at::Tensor scales_of(const GroupSpan& group) const {
    if (!is_cut()) return scales[group.index];
    return is_cut_in_depth ? scales.narrow(0, group.index * outer_size(), outer_size())
                           : scales.narrow(0, group.begin, group.size);
  }

  void check_scales(std::int64_t groups) const {
    const std::vector<std::int64_t> sizes =
        is_cut() ? std::vector{outer_size() * (is_cut_in_depth ? groups : 1)}
                 : std::vector{groups, outer_size()};
    TORCH_CHECK_VALUE(scales.scalar_type() == at::kFloat,
                      "On compute capability 9.0 the scales must be float32, but got ",
                      scales.scalar_type());
    TORCH_CHECK(scales.sizes().equals(sizes) && (scales.stride(-1) == 1 || scales.size(-1) <= 1),
                "scale must have shape ", c10::IntArrayRef(sizes),
                " and be contiguous in the last dimension, but got shape ", scales.sizes(),
                " and strides ", scales.strides());
  }
};

class GroupedProduct {
 public:
  GroupedProduct(const OpArguments& given, at::Tensor left_scales, at::Tensor right_scales)
      : left_{given.first(), std::move(left_scales), -2},
        right_{given.tensor("mat2"), std::move(right_scales), -1},
        offsets_(given.tensor("offs")) {
    left_.is_cut_in_depth = right_.is_cut_in_depth = left_.is_cut() && right_.is_cut();
    TORCH_CHECK(!given.tensor("bias").defined(), "Bias not supported yet");
    TORCH_CHECK(left_.is_cut_in_depth || left_.matrices.size(-1) == right_.matrices.size(-2),
                "contraction dimension of mat_a and mat_b must match");
    TORCH_CHECK(offsets_.defined() == (left_.is_cut() || right_.is_cut()),
                "Have to provide offsets if there is a 2d matrix, or no offset if both matrices "
                "are 3d");
    if (offsets_.defined() && !has_grouped_kernel()) {
      offsets_ = offsets_.clamp_max(cut_size()).contiguous();
    }
    TORCH_CHECK(!offsets_.defined() || (offsets_.dim() == 1 && offsets_.scalar_type() == at::kInt &&
                                        offsets_.is_contiguous()),
                "Offsets have to be int32, 1D and contiguous");
    for (const GroupedOperand* const side : {&left_, &right_}) {
      TORCH_CHECK(side->is_cut() || side->matrices.size(0) == groups(),
                  "matrix batch sizes have to match");
      if (side->scales.defined()) side->check_scales(groups());
    }
  }

  [[nodiscard]] at::Tensor compute(at::ScalarType type) const {
    at::Tensor result = allocate(type);
    GroupSpan group;
    for (; group.index < groups(); ++group.index, group.begin += group.size) {
      if (offsets_.defined()) {
        group.size = offsets_.const_data_ptr<std::int32_t>()[group.index] - group.begin;
        check_size(group, result);
      }
      const at::Tensor left = left_.matrix_of(group);
      const at::Tensor right = right_.matrix_of(group);
      const at::Tensor part = result.dim() == 3
                                  ? result[group.index]
                                  : result.narrow(left_.is_cut() ? 0 : 1, group.begin, group.size);
      if (part.numel() == 0) continue;
      const at::Tensor product = as_float32(left).mm(as_float32(right));
      if (left_.scales.defined()) {
        product.mul_(left_.scales_of(group).unsqueeze(1)).mul_(right_.scales_of(group));
      }
      part.copy_(product);
    }
    return result;
  }

 private:
  // For other types CUDA multiplies slices, and so takes any offsets that slicing does.
  [[nodiscard]] bool has_grouped_kernel() const {
    return left_.scales.defined() || left_.matrices.scalar_type() == at::kBFloat16;
  }

  [[nodiscard]] std::int64_t cut_size() const {
    const GroupedOperand& side = left_.is_cut() ? left_ : right_;
    return side.matrices.size(side.cut_dim());
  }

  [[nodiscard]] std::int64_t groups() const {
    return (offsets_.defined() ? offsets_ : left_.matrices).size(0);
  }

  // Its rows are aligned. Nothing writes what lies past the last offset, so that is poisoned.
  [[nodiscard]] at::Tensor allocate(at::ScalarType type) const {
    const auto unit = kGroupAlignment / static_cast<std::int64_t>(c10::elementSize(type));
    const std::int64_t rows = left_.outer_size();
    const std::int64_t pitch = (right_.outer_size() + unit - 1) / unit * unit;
    const at::TensorOptions options = left_.matrices.options().dtype(type);
    if (left_.is_cut() == right_.is_cut()) {
      return left_.matrices.new_empty_strided({groups(), rows, right_.outer_size()},
                                              {rows * pitch, pitch, 1}, options);
    }
    at::Tensor result =
        left_.matrices.new_empty_strided({rows, right_.outer_size()}, {pitch, 1}, options);
    if (device_owner().topology().poison && result.numel() != 0) {
      sim::poison({static_cast<std::byte*>(result.data_ptr()), result.storage().nbytes()});
    }
    return result;
  }

  void check_size(const GroupSpan& group, const at::Tensor& result) const {
    TORCH_CHECK(group.size >= 0, "CUDA error: device-side assert triggered: offset ", group.index,
                " is less than the one before it");
    // No group follows the last.
    if (!has_grouped_kernel() || group.index + 1 == groups()) return;
    const auto keeps_alignment = [&](const GroupedOperand& side) {
      return !side.is_cut_along_memory() || is_aligned_count(group.size, side.matrices);
    };
    TORCH_CHECK(keeps_alignment(left_) && keeps_alignment(right_) &&
                    (left_.is_cut() || is_aligned_count(group.size, result)),
                "CUDA error: device-side assert triggered: group ", group.index, " has size ",
                group.size, ", which with these layouts must make a multiple of 16 bytes");
  }

  GroupedOperand left_;
  GroupedOperand right_;
  at::Tensor offsets_;
};

// The second form of the op has lists of scales and of their recipes.
at::Tensor row_scales_of(const OpArguments& given, const std::string& side) {
  const c10::IValue scales = given["scale_" + side];
  if (scales.isTensor()) return scales.toTensor();
  const std::vector<std::int64_t> by_rows{1};
  TORCH_CHECK_VALUE(
      scales.toListRef().size() == 1 && given["recipe_" + side].toIntVector() == by_rows,
      "On compute capability 9.0 a grouped product takes only RowWise scales");
  return scales.toListRef().front().toTensor();
}

}  // namespace

void run_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                    c10::DeviceIndex /*device*/) {
  const OpArguments given(op.schema(), stack);
  const at::ScalarType type = given.first().scalar_type();
  TORCH_CHECK(type == at::kFloat || kNarrowFloats.contains(type),
              "Expected mat_a to be Float32, BFloat16 or Float16 matrix, got ", type);
  TORCH_CHECK(given.tensor("mat2").scalar_type() == type,
              "expected mat1 and mat2 to have the same dtype, but got ", type, " and ",
              given.tensor("mat2").scalar_type());
  TORCH_CHECK(given["out_dtype"].toOptional<at::ScalarType>().value_or(type) == type,
              "Grouped gemm output dtype must match `mat_a` dtype");
  at::Tensor result = GroupedProduct(given, {}, {}).compute(type);
  torch::jit::drop(stack, given.all().size());
  stack.emplace_back(std::move(result));
}

void run_scaled_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           c10::DeviceIndex /*device*/) {
  const OpArguments given(op.schema(), stack);
  const at::Tensor& left = given.first();
  const at::Tensor right = given.tensor("mat2");
  TORCH_CHECK_VALUE(
      left.scalar_type() == at::kFloat8_e4m3fn && right.scalar_type() == at::kFloat8_e4m3fn,
      "Expected mat_a and mat_b to be Float8_e4m3fn, got ", left.scalar_type(), " and ",
      right.scalar_type());
  TORCH_CHECK_VALUE(!is_column_major(left), "Expected mat1 to not be transposed");
  TORCH_CHECK_VALUE(is_column_major(right), "Expected mat2 to be transposed");
  TORCH_CHECK_VALUE(left.size(-1) % 16 == 0 && right.size(-2) % 16 == 0 && right.size(-1) % 16 == 0,
                    "Expected the trailing dimension of mat_a and the shape of mat_b to be "
                    "divisible by 16, but got ",
                    left.sizes(), " and ", right.sizes());
  TORCH_CHECK_VALUE(!given.tensor("scale_result").defined(), "Scale result not supported yet");
  TORCH_CHECK_VALUE(
      given["out_dtype"].toOptional<at::ScalarType>().value_or(at::kBFloat16) == at::kBFloat16,
      "Only bf16 high precision output types are supported for grouped gemm");
  at::Tensor result = GroupedProduct(given, row_scales_of(given, "a"), row_scales_of(given, "b"))
                          .compute(at::kBFloat16);
  torch::jit::drop(stack, given.all().size());
  stack.emplace_back(std::move(result));
}

}  // namespace manyrank::pytorch
