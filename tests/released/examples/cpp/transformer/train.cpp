#include "train.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include "manyrank/parallel/pipeline.h"
#include "manyrank/parallel/tensor_parallel.h"
#include "model.h"

namespace transformer {
namespace {

namespace parity = manyrank::parity;
using namespace manyrank::parallel;

constexpr int kMicrobatchSize = 2;

std::int64_t global_batch(const Settings& settings) {
  return settings.ranks / (settings.pp * settings.tp) *
         settings.pipeline_schedule().microbatches() * kMicrobatchSize;
}

std::unique_ptr<torch::optim::Optimizer> optimizer_for(const Settings& settings,
                                                       const std::vector<at::Tensor>& tensors) {
  if (settings.optimizer == "adam") return std::make_unique<torch::optim::Adam>(tensors, 0.01);
  return std::make_unique<torch::optim::SGD>(tensors, torch::optim::SGDOptions(0.1).momentum(0.9));
}

// The layers of this rank's stages, cut by tensor parallelism. Each layer is one unit.
struct LocalModel {
  std::vector<Layer> layers;
  std::vector<Unit> units;
  std::map<int, Range> stages;  // which layers each has

  LocalModel(const Settings& settings, const Schedule& schedule, const Mesh& mesh,
             at::Device device) {
    const Weights weights = initial_weights(settings.layers(), settings.seed,
                                            at::dtype(settings.stored_type()).device(device));
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      if (schedule.rank_of(stage) != mesh["pp"].rank()) continue;
      const std::int64_t first = std::ssize(layers);
      if (stage == 0) add(weights, "embed.", embedding(weights));
      const Range blocks = share_of(settings.layers(), stage, schedule.stages());
      for (std::int64_t index = blocks.begin; index < blocks.begin + blocks.size; ++index) {
        add_block(weights, c10::str("blocks.", index, "."), mesh["tp"]);
      }
      if (stage + 1 == schedule.stages()) add(weights, "head.", head(weights));
      stages[stage] = {first, std::ssize(layers) - first};
    }
  }

  // `whole` begins the names of the layer's parameters that are not cut.
  void add(const Weights& weights, const std::string& whole, Layer layer, Unit unit = {}) {
    for (const auto& [name, tensor] : weights) {
      if (name.starts_with(whole)) unit.push_back({name, tensor});
    }
    layers.push_back(std::move(layer));
    units.push_back(std::move(unit));
  }

  void add_block(const Weights& weights, const std::string& name, const Group& group) {
    Unit cut;
    Layer layer = block(weights, name, [&](const std::string& part) {
      const bool in_mlp = part.ends_with("up.") || part.ends_with("down.");
      const bool joins = part.ends_with("mix.") || part.ends_with("down.");
      ShardedLinear linear = (joins ? ShardedLinear::by_rows : ShardedLinear::by_columns)(
          group, weights.at(part + "weight"), weights.at(part + "bias"), in_mlp ? 1 : kHeadWidth);
      std::ranges::copy(linear.parameters(part), std::back_inserter(cut));
      return linear;
    });
    add(weights, name + "norm", std::move(layer), cut);
  }
};

// Tells parity where this rank's elements lie in the whole parameters.
std::vector<parity::Parameter> described(const std::vector<Piece>& pieces) {
  std::vector<parity::Parameter> parameters;
  for (const Piece& piece : pieces) {
    parity::Layout layout{piece.of.tensor.sizes().vec()};
    if (const std::optional<Cut>& cut = piece.of.cut) {
      const std::int64_t own = std::exchange(layout.shape[cut->dim], cut->length);
      layout = parity::slice_of(layout.shape, cut->dim, cut->begin, own);
    }
    layout.first = piece.first;
    parameters.push_back({piece.of.name, piece.value, piece.gradient, layout});
  }
  return parameters;
}

}  // namespace

std::vector<double> train(const Settings& settings, const World& world,
                          parity::TensorRecorder* recorder) {
  const Schedule schedule = settings.pipeline_schedule();
  const Mesh mesh(world, settings.mesh());
  const Group& replicas = mesh["dp"];
  const LocalModel model(settings, schedule, mesh, world.device);
  const std::unique_ptr<DataParallel> data =
      settings.zero == 0
          ? make_ddp(replicas, model.units,
                     {.bucket_bytes = 8192, .backward_passes = schedule.microbatches()})
          : make_zero(replicas, model.units,
                      {.stage = settings.zero, .compute_type = settings.compute_type()});
  const auto optimizer = optimizer_for(settings, data->trainable());

  std::vector<at::Tensor> microbatches;
  std::map<int, Pipeline::Stage> stages;
  for (const auto& [stage, own] : model.stages) {
    stages[stage] = [&, stage, own](const at::Tensor& input, int index) {
      at::Tensor x = stage == 0 ? microbatches[index] : input;
      for (std::int64_t layer = own.begin; layer < own.begin + own.size; ++layer) {
        x = data->run(layer, [&] { return model.layers[layer](x); });
      }
      return stage + 1 == schedule.stages() ? loss_of(x, microbatches[index]) : x;
    };
  }
  const Pipeline pipeline(mesh["pp"], schedule, stages,
                          {{kMicrobatchSize, kLength, kWidth},
                           at::dtype(settings.compute_type()).device(world.device)});

  std::vector<double> losses;
  for (int step = 0; step < settings.steps; ++step) {
    microbatches = tokens_for(step, settings.seed, global_batch(settings), world.device)
                       .chunk(replicas.size())[replicas.rank()]
                       .split(kMicrobatchSize);
    const at::Tensor loss = pipeline.step();
    data->finish_backward();
    if (settings.clip > 0) clip_grad_norm(*data, settings.clip, mesh["tp"], mesh["pp"]);
    const auto update = [&] { optimizer->step(); };
    recorder != nullptr ? recorder->step(described(data->pieces()), update) : update();
    optimizer->zero_grad();
    data->finish_step();

    if (!loss.defined()) continue;
    replicas.all_reduce(loss).wait();
    if (replicas.rank() == 0 && mesh["tp"].rank() == 0)
      losses.push_back(loss.item<double>() / replicas.size());
  }
  return losses;
}

void train_alone(const Settings& settings, at::Device device, parity::TensorRecorder& recorder) {
  const Weights stored = initial_weights(settings.layers(), settings.seed,
                                         at::dtype(settings.stored_type()).device(device));
  std::vector<at::Tensor> tensors;
  std::vector<parity::Parameter> parameters;
  for (const auto& [name, tensor] : stored) {
    tensors.push_back(tensor);
    parameters.push_back({name, tensor});
  }
  const auto optimizer = optimizer_for(settings, tensors);
  for (int step = 0; step < settings.steps; ++step) {
    Weights weights;
    for (const auto& [name, tensor] : stored) weights[name] = tensor.to(settings.compute_type());
    const auto linear = [&](const std::string& name) { return whole_linear(weights, name); };
    const at::Tensor tokens = tokens_for(step, settings.seed, global_batch(settings), device);
    at::Tensor x = embedding(weights)(tokens);
    for (int layer = 0; layer < settings.layers(); ++layer)
      x = block(weights, c10::str("blocks.", layer, "."), linear)(x);
    loss_of(head(weights)(x), tokens).backward();
    if (settings.clip > 0) torch::nn::utils::clip_grad_norm_(tensors, settings.clip);
    recorder.step(parameters, [&] { optimizer->step(); });
    optimizer->zero_grad();
  }
}

}  // namespace transformer
