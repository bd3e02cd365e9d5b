#include "device/dry/stand_ins.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

namespace manyrank::pytorch::dry {
namespace {

// Runs the op with one element in place of each device tensor.
Contents try_on_samples(const TensorOp& op, std::span<const c10::IValue> arguments) {
  const bool overwrites = op.traits->copies || op.traits->dry_kind == OpKind::fills;
  Origin origin = Origin::real;
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  try {
    for (c10::IValue& value : stack) {
      const bool is_target = overwrites && &value == stack.data();
      map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        const bool is_on_device = op.aliases.is_alias(tensor);
        if (tensor.dim() == 0 && !is_target && (!is_on_device || make_readable(tensor))) {
          if (is_on_device && !Block(tensor).contents().is_real()) origin = Origin::stand_in;
          return is_on_device ? tensor.clone() : tensor;
        }
        Contents contents = is_on_device ? Block(tensor).contents() : Contents();
        if (contents.is_stored) contents.origin = Origin::stand_in;
        if (!is_target && !contents.is_real()) origin = contents.origin;
        return at::empty({1}, tensor.scalar_type()).fill_(contents.value);
      });
    }
    run_host_kernel(op, stack);
    if (!overwrites && origin == Origin::drawn) origin = Origin::stand_in;
    return {false, origin, stack.back().toTensor().item()};
  } catch (const std::exception&) {
    return {};
  }
}

bool has_only_flags(const TensorOp& op) {
  return std::ranges::all_of(op.aliases.arguments(), [](const HostAliases::Argument& argument) {
    return argument.host.scalar_type() == at::kBool;
  });
}

// A loop that draws again until all values are within bounds must end.
Contents mean_of_draw(const TensorOp& op, std::span<const c10::IValue> arguments) {
  const std::string& name = op.handle.schema().name();
  if (name == "aten::normal_") return {false, Origin::drawn, arguments[1].toDouble()};
  if (name != "aten::uniform_") return {};
  return {false, Origin::drawn, (arguments[1].toDouble() + arguments[2].toDouble()) / 2};
}

}  // namespace

bool is_test(const TensorOp& op) {
  static const auto* const names = new std::set<std::string>{
      "aten::eq",       "aten::ne",          "aten::lt",     "aten::le",
      "aten::gt",       "aten::ge",          "aten::isnan",  "aten::isposinf",
      "aten::isneginf", "aten::logical_not", "aten::signbit"};
  return names->contains(op.handle.schema().name()) ||
         (has_only_flags(op) && op.handle.hasTag(at::Tag::pointwise));
}

Contents stand_in_for(const TensorOp& op, std::span<const c10::IValue> arguments) {
  const OpKind kind = op.traits->dry_kind;
  if (kind == OpKind::draws) return mean_of_draw(op, arguments);
  if (kind == OpKind::moves && !op.aliases.arguments().empty()) {
    const at::Tensor& first = op.aliases.arguments().front().host;
    if (first.scalar_type() == at::kBool)
      return {false, Origin::stand_in, Block(first).contents().value};
  }
  if (kind == OpKind::summarizes) {
    const Contents input = Block(arguments[0].toTensor()).contents();
    const bool is_zero =
        !input.is_stored && input.origin != Origin::drawn && input.value.toComplexDouble() == 0.0;
    return {false, Origin::stand_in, is_zero ? 0 : 1};
  }
  return kind == OpKind::fills || op.traits->copies || is_test(op) ? try_on_samples(op, arguments)
                                                                   : Contents();
}

void spread_choices(const TensorOp& op, std::span<const c10::IValue> arguments,
                    const at::Tensor& positions) {
  const at::Tensor& scores = arguments[0].toTensor();
  const std::optional<int> given = op.handle.schema().argumentIndexWithName("dim");
  if (positions.numel() == 0 || scores.dim() == 0 || (given && arguments[*given].isNone()))
    return void(positions.zero_());
  const std::int64_t dim = given ? arguments[*given].toInt() : -1;
  const at::Tensor rows =
      positions.dim() == scores.dim() ? positions.movedim(dim, -1) : positions.unsqueeze(-1);
  const std::int64_t each = rows.size(-1);
  const at::Tensor turns = at::arange(rows.numel() / each).unsqueeze(1).add(at::arange(each));
  rows.copy_(turns.remainder(scores.size(dim)).view(rows.sizes()));
}

void spread_counts(const at::Tensor& bins, std::int64_t total) {
  if (bins.numel() == 0) return;
  bins.fill_(total / bins.numel());
  bins.narrow(0, 0, total % bins.numel()).add_(1);
}

}  // namespace manyrank::pytorch::dry
