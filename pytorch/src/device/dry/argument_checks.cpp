#include "device/dry/argument_checks.h"

#include <c10/core/WrapDimMinimal.h>

#include "device/dry/contents.h"

namespace manyrank::pytorch::dry {
namespace {

void require_one_type(const OpArguments& given) {
  for (const c10::IValue& value : given.all()) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& other = value.toTensor();
    TORCH_CHECK(other.dtype() == given.first().dtype() || other.is_same(given.tensor("index")),
                given.op_name(), ": the tensors must have the same dtype, but got ",
                given.first().scalar_type(), " and ", other.scalar_type());
  }
}

// Only real indices can be wrong.
void require_within(const at::Tensor& indices, std::int64_t least, std::int64_t size,
                    std::optional<std::int64_t> ignored = {}) {
  if (indices.numel() == 0 || !isIntegralType(indices.scalar_type(), false) ||
      !Block(indices).contents().is_real() || !make_readable(indices)) {
    return;
  }
  const at::Tensor used = ignored ? indices.masked_fill(indices.eq(*ignored), 0) : indices;
  for (const at::Tensor& extreme : {used.min(), used.max()}) {
    const auto index = extreme.item<std::int64_t>();
    TORCH_CHECK_INDEX(index >= least && index < size, "index ", index,
                      " is out of bounds for a dimension of size ", size);
  }
}

void check_index_of_dimension(const OpArguments& given) {
  const at::Tensor& self = given.first();
  if (self.dim() != 0) require_within(given.tensor("index"), 0, self.size(given["dim"].toInt()));
}

// A mask may take several dimensions, so the indices after one are left alone.
void check_indices(const OpArguments& given) {
  std::int64_t dim = 0;
  for (const c10::IValue& index : given.all()[1].toListRef()) {
    if (index.isTensor() && index.toTensor().defined()) {
      if (index.toTensor().itemsize() == 1 || dim >= given.first().dim()) return;
      require_within(index.toTensor(), -given.first().size(dim), given.first().size(dim));
    }
    ++dim;
  }
}

void check_added_rows(const OpArguments& given) {
  const at::Tensor source = given.tensor("source");
  if (given.first().dim() == 0 || source.dim() == 0) return;
  std::vector<std::int64_t> expected = given.first().sizes().vec();
  expected[c10::maybe_wrap_dim(given["dim"].toInt(), given.first().dim())] =
      given.tensor("index").numel();
  TORCH_CHECK(source.sizes() == c10::IntArrayRef(expected), given.op_name(),
              ": the source must have the shape ", c10::IntArrayRef(expected), ", but has ",
              source.sizes());
}

void check_classes(const OpArguments& given) {
  const at::Tensor& scores = given.first();
  const at::Tensor target = given.tensor("target");
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
              "expected target dtype to be Long or Byte, but got ", target.scalar_type());
  if (scores.dim() == 0) return;
  require_within(target, 0, scores.size(scores.dim() == 1 ? 0 : 1), given["ignore_index"].toInt());
}

}  // namespace

const OpTable<ArgumentCheck>& argument_checks() {
  static const auto* const table = [] {
    auto* const checks = new OpTable<ArgumentCheck>;
    checks->add(&require_one_type,
                "mm addmm addmm_ convolution index_add index_add_ _index_put_impl_");
    checks->add(&check_index_of_dimension, "index_select gather");
    checks->add(&check_indices, "index _index_put_impl_");
    checks->add(&check_added_rows, "index_add index_add_");
    checks->add(&check_classes, "nll_loss_forward nll_loss2d_forward");
    return checks;
  }();
  return *table;
}

}  // namespace manyrank::pytorch::dry
