#include "threads/native_kernels.h"

#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "device/kernels.h"

namespace manyrank::pytorch {
namespace {

at::Tensor plain_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const std::optional<at::Tensor>& given_mask, double dropout,
                           bool is_causal, std::optional<double> scale, bool grouped) {
  std::optional<at::Tensor> mask = given_mask;
  if (mask && mask->defined() && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, q.scalar_type())
               .masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(q, k, v, mask, dropout, is_causal,
                                                            std::nullopt, scale, grouped));
}

}  // namespace

void install_native_kernels() {
  const WithoutWarnings quiet;
  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "manyrank", 0);
  for (const auto key : {c10::DispatchKey::AutogradCUDA, c10::DispatchKey::CUDA}) {
    aten->impl("scaled_dot_product_attention", torch::dispatch(key, TORCH_FN(plain_attention)));
  }
}

}  // namespace manyrank::pytorch
