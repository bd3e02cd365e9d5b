#include "manyrank/parallel/tensor_parallel.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/linear.h>

#include "require.h"

namespace manyrank::parallel {
namespace {

at::Tensor summed(const Group& group, const at::Tensor& tensor) {
  at::Tensor sum = tensor.detach().clone(at::MemoryFormat::Contiguous);
  group.all_reduce(sum).wait();
  return sum;
}

// The same values, whose gradient is the sum of all ranks' gradients.
at::Tensor sum_in_backward(const Group& group, const at::Tensor& input) {
  if (group.size() == 1 || !input.requires_grad() || !at::GradMode::is_enabled()) return input;
  at::Tensor own = input.view_as(input);
  own.register_hook([group](const at::Tensor& gradient) { return summed(group, gradient); });
  return own;
}

// The sum over the ranks, whose gradient each rank takes for its own term. Autograd does not see
// the call, and a product does not save its result, so summing in place is just that.
at::Tensor sum_in_forward(const Group& group, const at::Tensor& product) {
  at::Tensor term = product.contiguous();
  group.all_reduce(term.variable_data()).wait();
  return term;
}

at::Tensor own_copy(const at::Tensor& tensor) {
  return tensor.detach().clone(at::MemoryFormat::Contiguous).requires_grad_();
}

}  // namespace

ShardedLinear ShardedLinear::by_columns(Group group, const at::Tensor& weight,
                                        const at::Tensor& bias, std::int64_t block) {
  return {std::move(group), weight, bias, 0, block};
}

ShardedLinear ShardedLinear::by_rows(Group group, const at::Tensor& weight, const at::Tensor& bias,
                                     std::int64_t block) {
  return {std::move(group), weight, bias, 1, block};
}

ShardedLinear::ShardedLinear(Group group, const at::Tensor& weight, const at::Tensor& bias, int dim,
                             std::int64_t block)
    : group_(std::move(group)) {
  require(weight.dim() == 2, "a linear layer's weight has 2 dimensions, not ", weight.dim());
  const std::int64_t features = weight.size(dim);
  require(block > 0 && features % block == 0, features, " features do not make blocks of ", block);
  require(features / block >= group_.size(), features, " features in blocks of ", block,
          " are too few for ", group_.size(), " ranks");
  const Range blocks = share_of(features / block, group_.rank(), group_.size());
  cut_ = {dim, blocks.begin * block, features};
  weight_ = own_copy(weight.narrow(dim, cut_.begin, blocks.size * block));
  if (bias.defined())
    bias_ = own_copy(dim == 0 ? bias.narrow(0, cut_.begin, blocks.size * block) : bias);
}

at::Tensor ShardedLinear::operator()(const at::Tensor& input) const {
  if (cut_.dim == 0 || group_.size() == 1)
    return at::linear(sum_in_backward(group_, input), weight_, bias_);
  at::Tensor output = sum_in_forward(group_, at::linear(input, weight_));
  return bias_.defined() ? output.add(bias_) : output;
}

Unit ShardedLinear::parameters(const std::string& prefix) const {
  Unit unit{{prefix + "weight", weight_, cut_}};
  if (bias_.defined())
    unit.push_back({prefix + "bias", bias_, cut_.dim == 0 ? std::optional(cut_) : std::nullopt});
  return unit;
}

}  // namespace manyrank::parallel
