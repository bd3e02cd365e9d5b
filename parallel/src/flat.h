#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>

#include "manyrank/parallel/data_parallel.h"

namespace manyrank::parallel {

// Parameters end to end in one vector, so that one call moves them all.
class Flat {
 public:
  void add(const Parameter& parameter) {
    parameters_.push_back(parameter);
    ends_.push_back(ends_.back() + parameter.tensor.numel());
  }

  [[nodiscard]] const Unit& parameters() const { return parameters_; }
  [[nodiscard]] std::int64_t size() const { return ends_.back(); }
  [[nodiscard]] Range range(std::size_t index) const {
    return {ends_[index], ends_[index + 1] - ends_[index]};
  }
  [[nodiscard]] at::Tensor view(const at::Tensor& flat, std::size_t index) const {
    return flat.slice(0, ends_[index], ends_[index + 1]).view(parameters_[index].tensor.sizes());
  }

  // Zeros stand for padding, and for gradients that are undefined.
  [[nodiscard]] at::Tensor values(std::int64_t padded) const {
    return pack(padded, parameters_.front().tensor.scalar_type(),
                [](const at::Tensor& t) { return t; });
  }
  [[nodiscard]] at::Tensor gradients(std::int64_t padded, at::ScalarType type) const {
    return pack(padded, type, [](const at::Tensor& t) { return t.grad(); });
  }

 private:
  [[nodiscard]] at::Tensor pack(std::int64_t padded, at::ScalarType type,
                                const auto& source) const {
    const at::NoGradGuard no_grad;
    at::Tensor flat = at::zeros({padded}, parameters_.front().tensor.options().dtype(type));
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      const at::Tensor tensor = source(parameters_[index].tensor);
      if (tensor.defined()) view(flat, index).copy_(tensor);
    }
    return flat;
  }

  Unit parameters_;
  std::vector<std::int64_t> ends_{0};
};

}  // namespace manyrank::parallel
