#include "device/dry/sizes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "device/dry/contents.h"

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

bool settle_sizes(const TensorOp& op, std::span<const c10::IValue> arguments) {
  bool is_guess = false;
  for (const at::Tensor& tensor : deciding_tensors(op, arguments)) {
    const Contents contents = Block(tensor).contents();
    if (!op.aliases.is_alias(tensor) || contents.is_real() || op.handle.schema().is_mutable())
      continue;
    if (!contents.is_stored) Block(tensor).set({});
    is_guess = true;
  }
  return is_guess;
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
    given[1] = without_masks(op, given[0].toTensor(), given[1]);
  }
  if ((kind != OpKind::selects && kind != OpKind::counts) || schema.is_mutable()) return false;
  at::Tensor result = sized_result(op, given);
  if (!result.defined()) return false;
  torch::jit::drop(stack, given.size());
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace manyrank::pytorch::dry
