#include "manyrank/parallel/pipeline.h"

#include <random>

#include "mlp.h"

namespace manyrank::test {
namespace {

using namespace parallel;

// One step with a layer for each stage. Returns the most memory that it added.
std::int64_t run_pipeline(TorchRank& rank, const Table& table, int rows = 2) {
  constexpr int kWidth = 4;
  const Schedule schedule(table);
  const auto options = at::dtype(at::kDouble).device(rank.device());
  const at::Tensor batch = random({rows * schedule.microbatches(), kWidth}, 7, at::kDouble);
  const Mlp model(schedule.stages(), kWidth, options);
  std::map<int, Pipeline::Stage> stages;
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    if (schedule.rank_of(stage) != rank.index()) continue;
    stages[stage] = [&, stage](const at::Tensor& input, int index) {
      const at::Tensor x =
          model.layer(stage, stage == 0 ? batch.split(rows)[index].to(options) : input);
      return stage + 1 == schedule.stages() ? x.square().mean() : x;
    };
  }
  const std::int64_t before = rank.memory_allocated();
  rank.reset_peak_memory();
  Pipeline(Group(rank.world()), schedule, stages, {{rows, kWidth}, options}).step();

  const Mlp whole(schedule.stages(), kWidth, at::kDouble);
  whole.loss(batch).backward();
  for (const auto& [stage, function] : stages) {
    const at::Tensor gap =
        model.units[stage][0].tensor.grad().cpu().sub(whole.units[stage][0].tensor.grad());
    EXPECT_LT(gap.abs().max().item<double>(), 1e-14) << "stage " << stage;
  }
  return rank.max_memory_allocated() - before;
}

MANYRANK_TORCH_TEST(Pipeline, OneFOneBHoldsFewerActivationsThanGpipe, 4) {
  constexpr int kRows = 1024;
  constexpr std::int64_t kActivation = kRows * 4 * sizeof(double);
  // A micro-batch in flight holds a stage's input and output. Backward adds a few for a moment.
  EXPECT_GE(run_pipeline(rank, gpipe(4, 16), kRows), 2 * 16 * kActivation);
  EXPECT_LE(run_pipeline(rank, one_f_one_b(4, 16), kRows),
            (2 * (4 - rank.index()) + 7) * kActivation);
}

// Micro-batches take their next actions in a random order, with stages on random ranks.
Table random_table(int ranks, int seed) {
  std::mt19937 random(seed);
  const int stages = ranks + static_cast<int>(random() % 4);
  std::vector<int> owners(stages);
  for (int stage = 0; stage < stages; ++stage) owners[stage] = stage % ranks;
  std::ranges::shuffle(owners, random);
  std::vector<int> turns(2 * stages * (1 + random() % 4));
  for (std::size_t turn = 0; turn < turns.size(); ++turn) turns[turn] = turn / (2 * stages);
  std::ranges::shuffle(turns, random);
  Table table(ranks);
  std::map<int, int> done;
  for (const int microbatch : turns) {
    const int at = done[microbatch]++;
    const Action action = at < stages
                              ? Action{Action::Pass::forward, at, microbatch}
                              : Action{Action::Pass::backward, 2 * stages - 1 - at, microbatch};
    table[owners[action.stage]].push_back(action);
  }
  return table;
}

MANYRANK_TORCH_TEST(Pipeline, RunsAnyValidSchedule, 1, 2, 3, 5) {
  for (int seed = 0; seed < 10; ++seed) run_pipeline(rank, random_table(rank.size(), seed));
  run_pipeline(rank, interleaved_1f1b(rank.size(), 2 * rank.size(), 3));
}

TEST(Schedule, OneFOneBIsTheTextbookTable) {
  EXPECT_EQ(one_f_one_b(2, 3), parse_table("0F0 0F1 0B0 0F2 0B1 0B2  # rank 0\n\n"
                                           "1F0 1B0 1F1 1B1 1F2 1B2"));
}

TEST(Schedule, InterleavingShrinksTheBubble) {
  // Of (ranks - 1) forward and backward passes either way, but over stages of half the size.
  EXPECT_EQ(Schedule(one_f_one_b(4, 8)).ticks().size(), 2 * (8 + 3));
  EXPECT_EQ(Schedule(interleaved_1f1b(4, 8, 2)).ticks().size(), 2 * (16 + 3));
}

TEST(Schedule, RefusesATableByItsAction) {
  const auto table = [](const char* text) { return [=] { Schedule(parse_table(text)); }; };
  EXPECT_THAT(table("0F0 0B0\n1F0"), is_refused_with("action 1B0 is missing"));
  EXPECT_THAT(table("0F0 0F0 0B0"), is_refused_with("0F0 of rank 0 is in the schedule twice"));
  EXPECT_THAT(table("0F0 1B0\n1F0 0B0"),
              is_refused_with("1F0 of rank 1 is for a stage that rank 0"));
  EXPECT_THAT(table("0B0 0F0"), is_refused_with("action 0B0 of rank 0 waits for 0F0"));
  EXPECT_THAT(table("0F0 0B0 0F1 0B1\n1F0 1F1 1B0 1B1"),
              is_refused_with("1F1 of rank 1 waits for 0F1"));
  EXPECT_THAT(table("0F0 0X0"), is_refused_with("'0X0', which is no action"));
  EXPECT_THAT(table("0F2000000000"), is_refused_with("out of range"));
  EXPECT_THAT(table(""), is_refused_with("no ranks"));
  EXPECT_THAT([] { interleaved_1f1b(3, 4, 2); }, is_refused_with("multiple of its 3 ranks"));
}

}  // namespace
}  // namespace manyrank::test
