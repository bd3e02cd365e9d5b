#include <ATen/ops/zeros.h>

#include "manyrank/parallel/data_parallel.h"
#include "require.h"

namespace manyrank::parallel {

at::Tensor clip_grad_norm(const DataParallel& model, double max_norm, const Group& tensor,
                          const Group& pipeline) {
  constexpr double kEpsilon = 1e-6;  // as in torch::nn::utils::clip_grad_norm_
  require(max_norm > 0, "the norm to clip to must be positive, not ", max_norm);
  const at::Tensor like = model.trainable().front();
  const at::ScalarType type = promoteTypes(like.scalar_type(), at::kFloat);
  const std::vector<Piece> pieces = model.pieces();
  // Tensor parallel ranks add up what they have cut, but count once what each holds whole. They
  // may shard the latter differently, so the first rank's sum stands for all.
  at::Tensor squares = at::zeros({1}, like.options().dtype(type));
  for (const Piece& piece : pieces) {
    require(piece.gradient.defined(), piece.of.name,
            " has no gradient: call finish_backward() first");
    if (piece.of.cut || tensor.rank() == 0) squares.add_(piece.gradient.to(type).square().sum());
  }
  for (const Group& group : {model.shard_group(), tensor, pipeline})
    group.all_reduce(squares).wait();
  at::Tensor norm = squares.sqrt().squeeze();
  const at::Tensor scale = norm.add(kEpsilon).reciprocal().mul(max_norm).clamp_max(1);
  for (const Piece& piece : pieces) piece.gradient.mul_(scale);
  return norm;
}

}  // namespace manyrank::parallel
