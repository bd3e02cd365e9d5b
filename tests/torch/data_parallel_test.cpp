#include <torch/optim/adam.h>

#include "manyrank/parallel/mesh.h"
#include "manyrank/parallel/tensor_parallel.h"
#include "mlp.h"

namespace manyrank::test {
namespace {

using namespace parallel;

// Each piece's gradient against the one that the whole batch gives on the CPU.
void expect_gradients(const DataParallel& data, const Mlp& whole) {
  std::map<std::string, at::Tensor> expected;
  for (const Unit& unit : whole.units) {
    for (const Parameter& one : unit) expected[one.name] = one.tensor.grad().flatten();
  }
  for (const Piece& piece : data.pieces()) {
    const at::Tensor own = piece.gradient.cpu().flatten();
    const at::Tensor theirs = expected.at(piece.of.name).narrow(0, piece.first, own.numel());
    EXPECT_LT(own.sub(theirs).abs().max().item<double>(), 1e-14) << piece.of.name;
  }
}

MANYRANK_TORCH_TEST(DataParallel, AccumulatesTheMeanGradient, 1, 3, 5) {
  constexpr int kPasses = 2;
  const at::Tensor batch = random({kPasses * rank.size(), 7}, 9, at::kDouble);
  const Mlp whole(3, 7, at::kDouble);
  whole.loss(batch).backward();
  for (const int stage : {0, 1, 2, 3}) {
    // Only the first rank's start counts.
    const Mlp model(3, 7, at::dtype(at::kDouble).device(rank.device()), rank.index());
    const Group group(rank.world());
    const auto data = stage == 0 ? make_ddp(group, model.units, {500, kPasses})
                                 : make_zero(group, model.units, {.stage = stage});
    for (const at::Tensor& sample : batch.chunk(rank.size())[rank.index()].split(1)) {
      model.loss(sample.to(rank.device()), data.get()).div(kPasses).backward();
    }
    data->finish_backward();
    expect_gradients(*data, whole);
  }
}

MANYRANK_TORCH_TEST(Ddp, ReducesLateLayersWhileBackwardGoesOn, 2) {
  const Mlp model(3, 8, rank.device());
  const auto data = make_ddp(Group(rank.world()), model.units, {.bucket_bytes = 288});
  const auto calls = [&] { return rank.world()->getSequenceNumberForGroup(); };
  const std::uint64_t before = calls();
  std::uint64_t on_reaching_the_first = 0;
  const at::Tensor first = model.layer(0, random({2, 8}, 0, rank.device()));
  first.register_hook([&](const at::Tensor&) { on_reaching_the_first = calls(); });
  model.layer(2, model.layer(1, first)).sum().backward();
  data->finish_backward();
  EXPECT_EQ(on_reaching_the_first - before, 2);
  EXPECT_EQ(calls() - before, 3);
}

MANYRANK_TORCH_TEST(Zero, EachStageShardsOneMoreThing, 1, 2, 4, 8) {
  constexpr int kLayers = 8;
  constexpr int kWidth = 127;
  constexpr double kModel = kLayers * kWidth * (kWidth + 1) * sizeof(float);
  const double share = 1.0 / rank.size();
  const at::TensorOptions options = rank.device();
  const auto models_held = [&] { return rank.memory_allocated() / kModel; };
  for (const int stage : {1, 2, 3}) {
    SCOPED_TRACE(stage);
    const Mlp model(kLayers, kWidth, options);
    const auto data = make_zero(Group(rank.world()), model.units, {.stage = stage});
    const double parameters = share + (stage == 3 ? 0 : 1);
    EXPECT_NEAR(models_held(), parameters, 0.02);

    rank.reset_peak_memory();
    model.loss(random({1, kWidth}, 0, options), data.get()).backward();
    const double after_backward = models_held();
    data->finish_backward();
    EXPECT_NEAR(models_held(), parameters + share, 0.02);
    // Until then, later stages have at most one layer's gradients whole.
    EXPECT_NEAR(after_backward, parameters + (stage == 1 ? 1 : share + 1.0 / kLayers), 0.02);
    if (stage == 3) {
      EXPECT_LT(rank.max_memory_allocated() / kModel, 2 * share + 4.0 / kLayers);
    }

    torch::optim::Adam adam(data->trainable());
    adam.step();
    data->finish_step();
    EXPECT_NEAR(models_held(), parameters + 3 * share, 0.02);
  }
}

MANYRANK_TORCH_TEST(Ddp, NamesAForgottenFinish, 2) {
  const Mlp model(1, 4, rank.device());
  const auto data = make_ddp(Group(rank.world()), model.units);
  const at::Tensor x = random({1, 4}, 0, rank.device());
  model.loss(x).backward();
  EXPECT_THAT([&] { model.loss(x).backward(); }, is_refused_with("finish_backward() left out"));
}

MANYRANK_TORCH_TEST(ShardedLinear, RefusesARankWithNoFeatures, 3) {
  const at::Tensor weight = random({4, 4}, 0, rank.device());
  EXPECT_THAT([&] { ShardedLinear::by_columns(Group(rank.world()), weight, {}, 2); },
              is_refused_with("3 ranks"));
}

TEST(Mesh, RefusesAShapeByItsDimension) {
  const auto mesh = [](const std::vector<Dimension>& dimensions) {
    return [=] { Mesh::checked(dimensions, 12); };
  };
  EXPECT_THAT(mesh({{"pp", 2}, {"tp", 4}}),
              is_refused_with("'tp' of size 4 does not divide the 6"));
  EXPECT_THAT(mesh({{"pp", 0}}), is_refused_with("'pp' has size 0"));
  EXPECT_THAT(mesh({{"dp", 2}, {"dp", 6}}), is_refused_with("two dimensions named 'dp'"));
  EXPECT_THAT(mesh({{"a", -1}, {"b", -1}}), is_refused_with("'b' is the second"));
  EXPECT_THAT(mesh({{"pp", 2}, {"tp", 3}}), is_refused_with("holds 6 ranks, but the job has 12"));
}

MANYRANK_TORCH_TEST(Mesh, GroupsAreTheLinesOfTheGrid, 6) {
  const Mesh mesh({rank.index(), rank.size(), rank.device(),
                   [&](const std::vector<int>& ranks) { return rank.new_group(ranks); }},
                  {{"rows", Dimension::kRest}, {"columns", 3}});
  const auto sum_over = [&](const char* name) {
    const at::Tensor own = random({1}, 0, rank.device()).fill_(rank.index());
    mesh[name].all_reduce(own).wait();
    return own.item<int>();
  };
  EXPECT_EQ(sum_over("columns"), rank.index() < 3 ? 0 + 1 + 2 : 3 + 4 + 5);
  EXPECT_EQ(sum_over("rows"), 2 * (rank.index() % 3) + 3);
}

}  // namespace
}  // namespace manyrank::test
