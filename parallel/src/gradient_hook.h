#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>

#include "manyrank/parallel/data_parallel.h"
#include "require.h"

namespace manyrank::parallel {

// Calls back whenever backward has added to the parameter's gradient, for as long as this lives.
class GradientHook {
 public:
  GradientHook(const Parameter& parameter, std::function<void()> callback)
      : tensor_(parameter.tensor) {
    require(tensor_.defined() && tensor_.is_leaf() && tensor_.requires_grad(), parameter.name,
            " is not a parameter that needs a gradient");
    require(!torch::autograd::impl::post_acc_grad_hooks(tensor_), parameter.name,
            " is listed twice, or already belongs to another DataParallel");
    torch::autograd::impl::set_post_acc_grad_hooks(tensor_,
                                                   std::make_unique<Hook>(std::move(callback)));
  }
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook() { torch::autograd::impl::set_post_acc_grad_hooks(tensor_, nullptr); }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    explicit Hook(std::function<void()> given) : callback(std::move(given)) {}
    void operator()(const at::Tensor& /*parameter*/) override { callback(); }
    std::function<void()> callback;
  };

  at::Tensor tensor_;
};

}  // namespace manyrank::parallel
