#pragma once

// A stack of square layers, small enough to train many times over.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>

#include "manyrank/parallel/data_parallel.h"
#include "manyrank/torch_gtest.h"

namespace manyrank::test {

inline at::Tensor random(at::IntArrayRef shape, int seed, at::TensorOptions options) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble)
      .to(options.dtype(options.dtype()));
}

struct Mlp {
  std::vector<parallel::Unit> units;

  Mlp(int layers, int width, at::TensorOptions options, int seed = 0) {
    for (int layer = 0; layer < layers; ++layer) {
      const at::Tensor weight = random({width, width}, 100 * seed + 2 * layer, options);
      const at::Tensor bias = random({width}, 100 * seed + 2 * layer + 1, options);
      units.push_back({{c10::str(layer, ".weight"), weight.div(std::sqrt(width)).requires_grad_()},
                       {c10::str(layer, ".bias"), bias.div(10).requires_grad_()}});
    }
  }

  [[nodiscard]] at::Tensor layer(std::size_t index, const at::Tensor& x) const {
    return at::linear(x, units[index][0].tensor, units[index][1].tensor).tanh();
  }
  [[nodiscard]] at::Tensor loss(at::Tensor x, parallel::DataParallel* data = nullptr) const {
    for (std::size_t index = 0; index < units.size(); ++index) {
      x = data != nullptr ? data->run(index, [&] { return layer(index, x); }) : layer(index, x);
    }
    return x.square().mean();
  }
};

inline auto is_refused_with(const std::string& text) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(text));
}

}  // namespace manyrank::test
