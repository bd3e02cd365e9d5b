// How far a bfloat16 gradient sum lands from the exact one, as a job grows from 2 to 1,024 ranks.
//
//   reduction_error | python plot_reduction_error.py error.png

#include <manyrank/run.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>

namespace {

constexpr std::size_t kCount = 2048;
constexpr int kNodeSize = 8;  // the tree is a chain within each node

using Bfloat16 = std::uint16_t;

Bfloat16 narrow(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
}
float widen(Bfloat16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16U); }

// Each rank sees the true gradient, under noise of the same size.
std::vector<std::vector<Bfloat16>> draw_gradients(int ranks) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> truth(kCount);
  for (float& value : truth) value = normal(random);
  std::vector<std::vector<Bfloat16>> gradients(ranks);
  for (auto& own : gradients) {
    for (const float value : truth) own.push_back(narrow(value + normal(random)));
  }
  return gradients;
}

std::vector<Bfloat16> sum_in_bfloat16(manyrank::Rank& rank, const std::vector<Bfloat16>& own) {
  Bfloat16* const data = rank.upload(own);
  ncclAllReduce(data, data, kCount, ncclBfloat16, ncclSum, rank.comm(), rank.stream());
  return rank.download(data, kCount);
}

// What FSDP's reduce_dtype=torch.float32 does. The result is stored as bfloat16 again.
std::vector<Bfloat16> sum_in_float32(manyrank::Rank& rank, const std::vector<Bfloat16>& own) {
  std::vector<float> wide(kCount);
  std::ranges::transform(own, wide.begin(), widen);
  float* const data = rank.upload(wide);
  ncclAllReduce(data, data, kCount, ncclFloat, ncclSum, rank.comm(), rank.stream());
  std::vector<Bfloat16> sum(kCount);
  std::ranges::transform(rank.download(data, kCount), sum.begin(), narrow);
  return sum;
}

// The norm of the error, relative to that of the exact sum.
double error_of(const std::vector<std::vector<Bfloat16>>& gradients, const char* algorithms,
                decltype(sum_in_float32) reduce) {
  const auto ranks = static_cast<int>(gradients.size());
  std::vector<Bfloat16> sum;
  const manyrank::Report report =
      manyrank::run({.ranks = ranks,
                     .nodes = (ranks + kNodeSize - 1) / kNodeSize,
                     .host = manyrank::Host::fibers,
                     .profile = {.algorithms = algorithms}},
                    [&](manyrank::Rank& rank) { sum = reduce(rank, gradients[rank.index()]); });
  if (!report.findings.empty()) throw std::runtime_error(report.to_text());
  double errors = 0;
  double squares = 0;
  for (std::size_t i = 0; i < kCount; ++i) {
    double exact = 0;
    for (const auto& own : gradients) exact += widen(own[i]);
    errors += std::pow(widen(sum[i]) - exact, 2);
    squares += exact * exact;
  }
  return std::sqrt(errors / squares);
}

}  // namespace

int main() try {
  std::puts("ranks,bfloat16 ring,bfloat16 tree,float32 ring");
  for (int ranks = 2; ranks <= 1024; ranks *= 2) {
    const auto gradients = draw_gradients(ranks);
    std::printf("%d,%.4g,%.4g,%.4g\n", ranks, error_of(gradients, "ring", sum_in_bfloat16),
                error_of(gradients, "ring;allreduce:tree", sum_in_bfloat16),
                error_of(gradients, "ring", sum_in_float32));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
