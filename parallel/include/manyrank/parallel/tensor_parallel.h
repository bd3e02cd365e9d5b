#pragma once

// Linear layers cut across ranks. A column layer feeds a row layer with no call in between; the
// pair costs one all-reduce forward and one backward.

#include "manyrank/parallel/data_parallel.h"

namespace manyrank::parallel {

class ShardedLinear {
 public:
  // Each keeps this rank's share of a whole layer, which must be the same on all ranks. `bias` may
  // be undefined. Features are dealt in blocks of `block`, such as an attention head's, and need
  // not divide evenly. Throws std::invalid_argument if a rank would get none.

  // Takes all input features, and gives this rank's output features.
  static ShardedLinear by_columns(Group group, const at::Tensor& weight, const at::Tensor& bias,
                                  std::int64_t block = 1);
  // Takes this rank's input features, and gives all output features.
  static ShardedLinear by_rows(Group group, const at::Tensor& weight, const at::Tensor& bias,
                               std::int64_t block = 1);

  at::Tensor operator()(const at::Tensor& input) const;
  // Named `prefix` + "weight" and "bias".
  [[nodiscard]] Unit parameters(const std::string& prefix) const;

 private:
  ShardedLinear(Group group, const at::Tensor& weight, const at::Tensor& bias, int dim,
                std::int64_t block);

  Group group_;
  Cut cut_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace manyrank::parallel
