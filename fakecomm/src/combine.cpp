#include "combine.h"

#include <algorithm>
#include <cstring>

#include "manyrank/kernels/ring.h"

namespace manyrank::fakecomm {
namespace {

using kernels::Operand;

class TreeFold {
 public:
  TreeFold(const Tree& tree, const Call& call, std::vector<Operand> inputs, std::size_t count,
           bool fused)
      : tree_(tree),
        type_(call.type),
        op_(call.reduce_op),
        inputs_(std::move(inputs)),
        count_(count),
        variant_{fused, inputs_.size()} {
    if (op_ != ReduceOp::avg || !is_floating(type_)) return;
    op_ = ReduceOp::premul_sum;
    const auto share = to_element(type_, 1.0 / static_cast<double>(inputs_.size()));
    for (Operand& input : inputs_) input.scale = share;
  }

  // A child's result has been scaled already, so its scale is 1. Putting the first child before
  // the rank's own value lets that product fuse into the addition, as it does in NCCL.
  void fold(int rank, std::byte* out) const {
    const std::vector<int>& children = tree_.children[rank];
    std::vector<sim::Bytes> results(children.size(), sim::Bytes(count_ * size_of(type_)));
    std::vector<Operand> operands;
    for (std::size_t i = 0; i < children.size(); ++i) {
      fold(children[i], results[i].data());
      operands.push_back({results[i].data(), to_element(type_, 1)});
    }
    operands.insert(operands.begin() + (operands.empty() ? 0 : 1), inputs_[rank]);
    const bool divides_later = op_ == ReduceOp::avg && rank != tree_.root;
    kernels::reduce(type_, divides_later ? ReduceOp::sum : op_, operands, out, count_, variant_);
  }

 private:
  const Tree& tree_;
  DataType type_;
  ReduceOp op_;
  std::vector<Operand> inputs_;
  std::size_t count_;
  kernels::Variant variant_;
};

void fold_segment(const Plan& plan, const Segment& segment, const Call& call,
                  std::span<const Operand> inputs, bool fused, std::byte* out) {
  const std::size_t offset = segment.begin * size_of(call.type);
  const std::size_t count = segment.end - segment.begin;
  thread_local std::vector<Operand> operands;  // kept for its buffer
  operands.assign(inputs.begin(), inputs.end());
  if (!plan.rings.empty()) {
    const std::vector<int>& ring = plan.rings[segment.channel % plan.rings.size()];
    std::ranges::transform(ring, operands.begin(), [&](int rank) { return inputs[rank]; });
    std::ranges::rotate(operands, operands.begin() + segment.last + 1);
  } else if (plan.has_relative_trees) {
    std::ranges::rotate(operands, operands.begin() + segment.last + 1);
    std::ranges::reverse(operands);
  }
  for (Operand& operand : operands) operand.data += offset;

  if (!plan.rings.empty()) {
    kernels::reduce(call.type, call.reduce_op, operands, out, count, {.fused = fused});
  } else if (!plan.trees.empty()) {
    const Tree& tree = plan.trees[segment.channel % plan.trees.size()];
    TreeFold(tree, call, operands, count, fused).fold(tree.root, out);
  } else {
    kernels::reduce_exact(call.type, call.reduce_op, operands, out, count);
  }
}

// Under LL128 a thread has two words of each pack, and the compiler fuses only the first. Every
// eighth thread sends a flag as its second word. It loads a pack only every other time, and puts
// each half in a first word.
std::size_t fused_bytes_of_pack(std::size_t offset) {
  const std::size_t pack = offset % kFusionPeriod / kernels::kPackBytes;
  return pack < 32 && pack % 8 == 7 ? kernels::kPackBytes : kernels::kPackBytes / 2;
}

}  // namespace

void combine(const Plan& plan, const Segment& segment, const Call& call,
             std::span<const Operand> inputs, std::byte* out) {
  if (!plan.is_partly_fused) return fold_segment(plan, segment, call, inputs, plan.fused, out);
  sim::Bytes fused((segment.end - segment.begin) * size_of(call.type));
  fold_segment(plan, segment, call, inputs, /*fused=*/true, fused.data());
  fold_segment(plan, segment, call, inputs, /*fused=*/false, out);
  for (std::size_t offset = 0; offset < fused.size(); offset += kernels::kPackBytes) {
    std::memcpy(out + offset, &fused[offset],
                std::min(fused_bytes_of_pack(offset), fused.size() - offset));
  }
}

}  // namespace manyrank::fakecomm
