#include "device/dry/sizes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include <algorithm>

namespace manyrank::pytorch::dry {
namespace {

bool is_named(const TensorOp& op, std::string_view name) {
  return std::string_view(op.handle.schema().name()).substr(std::size("aten::") - 1) == name;
}

bool is_mask_index(const c10::IValue& index) {
  if (!index.isTensor() || !index.toTensor().defined()) return false;
  return index.toTensor().scalar_type() == at::kBool || index.toTensor().scalar_type() == at::kByte;
}

// Those whose values decide a size.
std::vector<at::Tensor> deciding_tensors(const TensorOp& op, std::span<const c10::IValue> given) {
  const OpKind kind = op.traits->dry_kind;
  if (kind == OpKind::deduplicates || is_named(op, "bincount") || is_named(op, "nonzero") ||
      (kind == OpKind::repeats && given[1].isNone())) {
    return {given[0].toTensor()};
  }
  if (kind != OpKind::selects) return {};
  if (given[1].isTensor()) return {given[1].toTensor()};
  std::vector<at::Tensor> masks;
  for (const c10::IValue& index : given[1].toListRef()) {
    if (is_mask_index(index)) masks.push_back(index.toTensor());
  }
  return masks;
}

bool is_readable(const TensorOp& op, const at::Tensor& tensor) {
  return !op.aliases.is_alias(tensor) || make_readable(tensor);
}

bool is_real(const TensorOp& op, const at::Tensor& tensor) {
  return !op.aliases.is_alias(tensor) || Block(tensor).contents().is_real();
}

std::int64_t count_selected(const TensorOp& op, const at::Tensor& mask) {
  if (is_readable(op, mask)) return mask.count_nonzero().item<std::int64_t>();
  return Block(mask).contents().value.toBool() ? mask.numel() : 0;
}

// A mask stands for one list of positions for each of its dimensions.
c10::IValue without_masks(const TensorOp& op, const at::Tensor& self, const c10::IValue& indices) {
  c10::impl::GenericList plain(indices.toList().elementType());
  for (const c10::IValue& index : indices.toListRef()) {
    if (!is_mask_index(index)) {
      plain.push_back(index);
      continue;
    }
    const at::Tensor& mask = index.toTensor();
    TORCH_CHECK_INDEX(plain.size() + mask.dim() <= self.sizes().size() &&
                          self.sizes().slice(plain.size(), mask.dim()) == mask.sizes(),
                      "The shape of the mask ", mask.sizes(),
                      " does not match the shape of the indexed tensor ", self.sizes());
    const at::Tensor positions = at::empty({count_selected(op, mask)}, at::kLong);
    for (std::int64_t dim = 0; dim < mask.dim(); ++dim) plain.push_back(positions);
  }
  return plain;
}

// An assignment has no Meta kernel that would check this.
void require_values_fit(const at::Tensor& self, const c10::IValue& indices,
                        const at::Tensor& values) {
  const auto without_bytes = [](const at::Tensor& tensor) {
    return tensor.defined() ? at::empty(tensor.sizes(), tensor.options().device(c10::kMeta))
                            : tensor;
  };
  c10::IValue plain = indices;
  map_tensors(plain, without_bytes);
  const at::Tensor chosen = without_bytes(self).index(plain.toOptionalTensorList());
  TORCH_CHECK(at::is_expandable_to(values.sizes(), chosen.sizes()),
              "shape mismatch: value tensor of shape ", values.sizes(),
              " cannot be broadcast to indexing result of shape ", chosen.sizes());
}

// Undefined unless the op's one result can be made without its kernel.
at::Tensor sized_result(const TensorOp& op, std::span<const c10::IValue> given) {
  const at::Tensor& self = given[0].toTensor();
  if (is_named(op, "nonzero"))
    return at::empty({self.dim(), count_selected(op, self)}, at::kLong).t();
  if (is_named(op, "masked_select")) {
    const at::Tensor& mask = given[1].toTensor();
    const std::int64_t all = c10::multiply_integers(at::infer_size(self.sizes(), mask.sizes()));
    return at::empty({all == 0 ? 0 : all / mask.numel() * count_selected(op, mask)}, self.dtype());
  }
  if (!is_named(op, "bincount")) return {};
  const std::int64_t bins = is_readable(op, self) ? self.max().item<std::int64_t>() + 1 : 2;
  const bool has_weights = given[1].isTensor() && given[1].toTensor().defined();
  const bool is_single = has_weights && given[1].toTensor().scalar_type() == at::kFloat;
  return at::empty({std::max(bins, given[2].toInt())}, is_single     ? at::kFloat
                                                       : has_weights ? at::kDouble
                                                                     : at::kLong);
}

}  // namespace

GuessedSizes::GuessedSizes(const TensorOp& op, std::span<const c10::IValue> arguments) {
  if (op.traits->dry_kind == OpKind::plain || op.handle.schema().is_mutable()) return;
  for (const at::Tensor& tensor : deciding_tensors(op, arguments)) {
    if (is_real(op, tensor)) continue;
    are_any_ = true;
    const Block block(tensor);
    if (block.contents().is_stored) continue;
    masks_.emplace_back(block, block.contents());
    block.set({});
  }
}

GuessedSizes::~GuessedSizes() {
  for (const auto& [block, contents] : masks_) block.set(contents);
}

bool make_sized_results(const TensorOp& op, torch::jit::Stack& stack) {
  const OpKind kind = op.traits->dry_kind;
  const c10::FunctionSchema& schema = op.handle.schema();
  const std::span<c10::IValue> given = std::span(stack).last(schema.arguments().size());
  if (kind == OpKind::repeats && given[1].isNone()) {
    const at::Tensor& repeats = given[0].toTensor();
    given[1] = is_readable(op, repeats)
                   ? repeats.sum().item<std::int64_t>()
                   : repeats.numel() * Block(repeats).contents().value.toLong();
  }
  if (kind == OpKind::selects && given.size() > 1 && given[1].isList()) {
    const bool is_exact = std::ranges::all_of(
        deciding_tensors(op, given), [&](const at::Tensor& mask) { return is_real(op, mask); });
    given[1] = without_masks(op, given[0].toTensor(), given[1]);
    if (is_exact && is_named(op, "_index_put_impl_"))
      require_values_fit(given[0].toTensor(), given[1], given[2].toTensor());
  }
  if ((kind != OpKind::selects && kind != OpKind::counts) || schema.is_mutable()) return false;
  at::Tensor result = sized_result(op, given);
  if (!result.defined()) return false;
  torch::jit::drop(stack, given.size());
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace manyrank::pytorch::dry
