// Reductions against a ring that really passes chunks from rank to rank, step by step.

#include "hosts.h"
#include "reference.h"

namespace manyrank::test {
namespace {

using kernels::DataType;
using kernels::ReduceOp;
using reference::Bits;
using Elements = std::vector<Bits>;

struct Problem {
  DataType type;
  ReduceOp op;
  std::vector<Elements> inputs;
  Elements scales;

  Problem(DataType type, ReduceOp op, int ranks, std::size_t count) : type(type), op(op) {
    std::mt19937_64 random(count + ranks);
    // A long input repeats a stretch whose length is prime, which is quicker to draw.
    for (int rank = 0; rank < ranks; ++rank) {
      Elements input =
          reference::random_elements(type, std::min<std::size_t>(count, 1009), random, false);
      while (input.size() < count) input.push_back(input[input.size() - 1009]);
      inputs.push_back(std::move(input));
    }
    scales = reference::random_elements(type, ranks, random, false);
  }

  // The first half of a ring all-reduce. At first each rank sends the chunk of the rank before it;
  // at each later step it adds its own part to what it got and sends that on. Chunk r ends at r.
  void pass_round(std::size_t begin, std::size_t chunk, Elements& result) const {
    const auto ranks = static_cast<int>(inputs.size());
    const reference::Traveller traveller(type, op, ranks);
    std::vector<Elements> inbox(ranks);
    for (int step = 1; step <= ranks; ++step) {
      std::vector<Elements> sent(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const std::size_t first = begin + (rank + ranks - step) % ranks * chunk;
        for (std::size_t i = first; i < std::min(first + chunk, result.size()); ++i) {
          const Bits value =
              step == 1 ? traveller.depart(inputs[rank][i], scales[rank])
                        : traveller.visit(inputs[rank][i], scales[rank], inbox[rank][i - first]);
          sent[(rank + 1) % ranks].push_back(value);
          if (step == ranks) result[i] = traveller.land(value);
        }
      }
      inbox = std::move(sent);
    }
  }

  [[nodiscard]] Elements all_reduce() const {
    Elements result(inputs[0].size());
    const std::size_t ranks = inputs.size();
    const std::size_t full = (2U << 20U) / size_of(type);
    for (std::size_t begin = 0; begin < result.size(); begin += ranks * full) {
      std::size_t chunk = 0;
      while (chunk < full && chunk * ranks < result.size() - begin) chunk += 16 / size_of(type);
      pass_round(begin, chunk, result);
    }
    return result;
  }

  [[nodiscard]] Elements reduce_scatter() const {
    Elements result(inputs[0].size());
    pass_round(0, result.size() / inputs.size(), result);
    return result;
  }

  [[nodiscard]] Elements reduce(int root) const {
    const auto ranks = static_cast<int>(inputs.size());
    const reference::Traveller traveller(type, op, ranks);
    Elements result = inputs[(root + 1) % ranks];
    for (Bits& value : result) value = traveller.depart(value, scales[(root + 1) % ranks]);
    for (int step = 2; step <= ranks; ++step) {
      const int rank = (root + step) % ranks;
      for (std::size_t i = 0; i < result.size(); ++i) {
        result[i] = traveller.visit(inputs[rank][i], scales[rank], result[i]);
      }
    }
    for (Bits& value : result) value = traveller.land(value);
    return result;
  }
};

// Runs the call in place and out of place, and compares this rank's part of `expected`.
void expect_result(Rank& rank, const Problem& problem, Op op, const Elements& expected) {
  const std::size_t width = size_of(problem.type);
  const std::size_t total = expected.size();
  const std::size_t count = op == Op::reduce_scatter ? total / rank.size : total;
  const std::size_t first = op == Op::reduce_scatter ? rank.index * count : 0;
  const int root = rank.size / 2;
  for (const bool in_place : {false, true}) {
    std::byte* const in = rank.context.allocate(rank.index, total * width);
    std::byte* const spare = rank.context.allocate(rank.index, count * width);
    std::byte* const out = in_place ? in + first * width : spare;
    reference::pack(problem.type, problem.inputs[rank.index], in);
    rank.run({.op = op,
              .type = problem.type,
              .count = count,
              .in = {{in, total}},
              .out = {{out, count}},
              .peer = root,
              .reduce_op = problem.op,
              .scale = problem.scales[rank.index]});
    rank.context.synchronize(rank.stream);
    if (op != Op::reduce || rank.index == root) {
      EXPECT_TRUE(std::ranges::equal(reference::unpack(problem.type, out, count),
                                     std::span(expected).subspan(first, count)))
          << name_of(op) << " " << name_of(problem.op) << " of " << count << " x "
          << name_of(problem.type) << " on rank " << rank.index << ", in place " << in_place;
    }
    if (!in_place) {
      EXPECT_TRUE(reference::unpack(problem.type, in, total) == problem.inputs[rank.index]);
    }
    rank.context.free(in);
    rank.context.free(spare);
  }
}

struct Case {
  Problem problem;
  Op op;
  Elements expected;
};

void expect_all(int ranks, const std::vector<Case>& cases) {
  const sim::Report report = run_ranks(Host::threads, ranks, [&](Rank& rank) {
    for (const Case& one : cases) expect_result(rank, one.problem, one.op, one.expected);
  });
  EXPECT_TRUE(report.findings.empty()) << report.to_text();
}

class Ring : public testing::TestWithParam<int> {};

TEST_P(Ring, EveryTypeAndOpAtSmallCounts) {
  const int ranks = GetParam();
  std::vector<Case> cases;
  for (const DataType type : reference::kAllTypes) {
    for (const ReduceOp op : reference::kAllOps) {
      if (ranks == 1 && type >= DataType::float8_e4m3 && op >= ReduceOp::avg) continue;  // refused
      for (const std::size_t count : {0, 1, 10, 100, 257}) {
        const Problem whole(type, op, ranks, count);
        const Problem blocks(type, op, ranks, count * ranks);
        cases.push_back({whole, Op::all_reduce, whole.all_reduce()});
        cases.push_back({whole, Op::reduce, whole.reduce(ranks / 2)});
        cases.push_back({blocks, Op::reduce_scatter, blocks.reduce_scatter()});
      }
    }
  }
  expect_all(ranks, cases);
}

TEST_P(Ring, AllReduceOverSeveralLoops) {
  const int ranks = GetParam();
  const std::size_t loop = static_cast<std::size_t>(ranks) * (2U << 20U);
  for (const Problem& problem :
       {Problem(DataType::float64, ReduceOp::avg, ranks, 2 * loop / 8 + 1001),
        Problem(DataType::float32, ReduceOp::sum, ranks, loop / 4 + 1)}) {
    expect_all(ranks, {{problem, Op::all_reduce, problem.all_reduce()}});
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, Ring, testing::Values(1, 2, 3, 5, 7, 8),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace manyrank::test
