#pragma once

#include <cstddef>
#include <span>

#include "manyrank/kernels/reduce.h"

namespace manyrank::kernels {

// A reduction as the scalar and the vector kernels take it: a floating-point average has become
// premul_sum with one scale for all operands.
class Fold {
 public:
  Fold(DataType type, ReduceOp op, std::span<const Operand> operands, Variant variant)
      : type_(type),
        op_(op),
        operands_(operands),
        fused_(variant.fused),
        ranks_(variant.ranks != 0 ? variant.ranks : operands.size()) {
    if (op == ReduceOp::avg && is_floating(type)) {
      op_ = ReduceOp::premul_sum;
      averages_ = true;
      reciprocal_ = to_element(type, 1.0 / static_cast<double>(ranks_));
    }
  }

  [[nodiscard]] DataType type() const { return type_; }
  [[nodiscard]] ReduceOp op() const { return op_; }
  [[nodiscard]] std::size_t size() const { return operands_.size(); }
  [[nodiscard]] const std::byte* data(std::size_t i) const { return operands_[i].data; }
  [[nodiscard]] ElementBits scale(std::size_t i) const {
    return averages_ ? reciprocal_ : operands_[i].scale;
  }
  [[nodiscard]] bool fused() const { return fused_; }
  [[nodiscard]] std::size_t ranks() const { return ranks_; }
  [[nodiscard]] bool is_copy() const { return size() == 1 && op_ != ReduceOp::premul_sum; }

 private:
  DataType type_;
  ReduceOp op_;
  std::span<const Operand> operands_;
  bool fused_;
  std::size_t ranks_;
  bool averages_ = false;
  ElementBits reciprocal_ = 0;
};

// Computes elements [begin, end) of `out` by the scalar definition.
void fold_scalar(const Fold& fold, std::byte* out, std::size_t begin, std::size_t end);

}  // namespace manyrank::kernels
