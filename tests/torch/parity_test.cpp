// Data parallel attention with a key bias, trained by Adam, with faults planted in one gradient.

#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/optim/adam.h>

#include "mlp.h"

namespace manyrank::test {
namespace {

using testing::HasSubstr;

struct Experiment {
  at::ScalarType type = at::kFloat;
  int seed = 0;
  int ranks = 3;
  // Gets the averaged gradient of the value weights, on the ranks and in step 2 only.
  std::function<void(const at::Tensor&, int rank)> fault;

  void train(TorchRank& rank, parity::TensorRecorder& recorder) const {
    constexpr int kWidth = 16;
    const auto options = at::dtype(type).device(rank.device());
    const Mlp model(4, kWidth, options, seed);
    const auto data = parallel::make_ddp(parallel::Group(rank.world()), model.units);
    torch::optim::Adam adam(data->trainable(), 0.01);
    for (int step = 0; step < 3; ++step) {
      const at::Tensor x = random({2 * ranks, 5, kWidth}, 1000 + 10 * seed + step, options)
                               .chunk(rank.size())[rank.index()];
      const auto project = [&](int i) {
        return at::linear(x, model.units[i][0].tensor, model.units[i][1].tensor);
      };
      const at::Tensor y = at::scaled_dot_product_attention(project(0), project(1), project(2));
      model.layer(3, y).sub(x).square().mean().backward();
      data->finish_backward();
      if (fault && step == 1 && rank.size() > 1)
        fault(model.units[2][0].tensor.grad(), rank.index());
      std::vector<parity::Parameter> parameters;
      for (const parallel::Piece& piece : data->pieces()) {
        parameters.push_back({piece.of.name, piece.value, piece.gradient});
      }
      recorder.step(parameters, [&] { adam.step(); });
      adam.zero_grad();
    }
  }

  [[nodiscard]] Report check() const {
    const Training training = [this](auto&... arguments) { train(arguments...); };
    return check_parity({.ranks = ranks}, training, training);
  }

  void expect(FindingKind kind, const std::vector<std::string>& texts) const {
    const Report report = check();
    ASSERT_FALSE(report.findings.empty()) << type << " seed " << seed << '\n' << report.to_text();
    EXPECT_EQ(report.findings[0].kind, kind);
    for (const std::string& text : texts) EXPECT_THAT(report.findings[0].message, HasSubstr(text));
  }
};

auto scaled_by(double factor) {
  return [=](const at::Tensor& gradient, int) { gradient.mul_(factor); };
}

TEST(Parity, NoFalseAlarmInTwentySeedsOfEachType) {
  for (const at::ScalarType type : {at::kDouble, at::kFloat, at::kBFloat16}) {
    for (int seed = 0; seed < 20; ++seed) {
      const Report report = Experiment{type, seed, 2 + seed % 4}.check();
      EXPECT_TRUE(is_clean(report)) << type << " seed " << seed;
      EXPECT_THAT(report.to_text(), HasSubstr("judged by size alone: 1.bias\n"));
    }
  }
}

TEST(Parity, CatchesATenthOfAPercentInFloat32AndTenPercentInBfloat16) {
  for (const auto& [type, error] : {std::pair(at::kFloat, 0.001), {at::kBFloat16, 0.1}}) {
    for (int seed = 0; seed < 5; ++seed) {
      const auto scattered = [&](const at::Tensor& gradient, int) {
        gradient.add_(gradient.mul(random(gradient.sizes(), seed, gradient.options()).sign()),
                      error);
      };
      for (const auto& fault : {std::function(scaled_by(1 + error)),
                                std::function(scaled_by(1 - error)), std::function(scattered)}) {
        Experiment{type, seed, 2 + seed, fault}.expect(FindingKind::parity_mismatch,
                                                       {"at step 2, the gradient of 2.weight"});
      }
    }
  }
}

TEST(Parity, NamesASumWhereAMeanWasMeant) {
  Experiment{.ranks = 4, .fault = scaled_by(4)}.expect(
      FindingKind::parity_mismatch,
      {"4.0 times the reference, the world size: a sum where a mean was meant", "ranks 0-3"});
}

TEST(Parity, FindsOneWrongElement) {
  Experiment{.fault = [](const at::Tensor& gradient, int) { gradient[2][3].zero_(); }}.expect(
      FindingKind::parity_mismatch, {"offset 35 (index [2, 3]) is 0, not"});
}

TEST(Parity, ReplicasMustAgreeToTheLastBit) {
  Experiment{.fault =
                 [](const at::Tensor& gradient, int rank) {
                   if (rank == 1) gradient.view(at::kInt)[0][5].bitwise_xor_(1);
                 }}
      .expect(FindingKind::replica_divergence,
              {"the gradient of 2.weight", "at step 2", "offset 5", "odd one out"});
}

TEST(Parity, ARunWithoutStepsIsNoPass) {
  const Training nothing = [](TorchRank&, parity::TensorRecorder&) {};
  const Report report = check_parity({}, nothing, nothing);
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, FindingKind::not_comparable);
}

}  // namespace
}  // namespace manyrank::test
