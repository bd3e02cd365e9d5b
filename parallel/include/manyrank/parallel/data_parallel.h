#pragma once

// Each rank trains on its own samples, and gradients are averaged. A step is:
//
//   for each micro-batch:  loss(parallel.run(unit, forward)...).backward();
//   parallel.finish_backward();
//   clip_grad_norm(parallel, ...);
//   optimizer.step();  optimizer.zero_grad();  parallel.finish_step();

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "manyrank/parallel/group.h"

namespace manyrank::parallel {

// How tensor parallelism has cut a parameter: this rank's begins at `begin` of `length`.
struct Cut {
  int dim = 0;
  std::int64_t begin = 0;
  std::int64_t length = 0;
};

struct Parameter {
  std::string name;
  at::Tensor tensor;
  std::optional<Cut> cut;
};

// Parameters that are used together, such as one layer's. Units come in the order of forward.
using Unit = std::vector<Parameter>;

// The parameters of a torch::nn::Module that need gradients.
Unit unit_of(const auto& module, const std::string& prefix = "") {
  Unit unit;
  for (const auto& item : module.named_parameters()) {
    if (item.value().requires_grad()) unit.push_back({prefix + item.key(), item.value()});
  }
  return unit;
}

// The elements of a parameter that this rank updates: a run of them, from `first` on.
struct Piece {
  Parameter of;
  std::int64_t first = 0;
  at::Tensor value;
  at::Tensor gradient;  // undefined before finish_backward()
};

// Not thread-safe. It must outlive the graphs that it has run. A parameter that no sample reaches
// gets a gradient of zeros.
class DataParallel {
 public:
  virtual ~DataParallel() = default;

  // Calls `forward`, which uses the unit's parameters and no others.
  virtual at::Tensor run(std::size_t unit, const std::function<at::Tensor()>& forward) = 0;
  // Call after the last backward pass of a step. Gradients are then the mean over the ranks.
  virtual void finish_backward() = 0;
  // Call after the optimizer's step.
  virtual void finish_step() = 0;

  // What to give to the optimizer.
  [[nodiscard]] virtual std::vector<at::Tensor> trainable() const = 0;
  [[nodiscard]] virtual std::vector<Piece> pieces() const = 0;
  // The ranks whose pieces together make the parameters.
  [[nodiscard]] virtual Group shard_group() const = 0;
};

struct DdpOptions {
  std::size_t bucket_bytes = std::size_t{25} << 20U;
  int backward_passes = 1;  // of each step; gradients accumulate, and are reduced during the last
};

// Every rank holds everything. Starts all ranks from the parameters of the group's first.
std::unique_ptr<DataParallel> make_ddp(Group group, const std::vector<Unit>& units,
                                       DdpOptions options = {});

struct ZeroOptions {
  // Each rank keeps its share of: 1 the optimizer's state, 2 the gradients too, 3 the parameters
  // too.
  int stage = 3;
  // For mixed precision. The optimizer keeps the parameters' own type, and so does the reduction.
  std::optional<at::ScalarType> compute_type;
  std::optional<at::ScalarType> reduce_type;
};

// Starts all ranks likewise. All ranks must use the same parameters in each pass. In stage 3 the
// parameters have no memory outside run() and their own backward.
std::unique_ptr<DataParallel> make_zero(Group group, const std::vector<Unit>& units,
                                        ZeroOptions options = {});

// Scales the gradients so that the whole model's have at most this norm, and returns the norm they
// had. A collective over the shards, and over these groups of tensor and pipeline parallelism.
at::Tensor clip_grad_norm(const DataParallel& model, double max_norm, const Group& tensor = {},
                          const Group& pipeline = {});

}  // namespace manyrank::parallel
