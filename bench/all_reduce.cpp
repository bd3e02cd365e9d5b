// The C++ rows of docs/figures.md. Times are rank 0's, from a common start until all have finished.

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstring>
#include <random>
#include <thread>

#include "manyrank/kernels/types.h"
#include "manyrank/run.h"

namespace {

using manyrank::Host;
using manyrank::Rank;
using manyrank::kernels::DataType;

constexpr int kRanks = 8;
constexpr std::size_t kLarge = std::size_t{32} << 20U;
constexpr std::size_t kSmall = 1024;
constexpr int kRounds = 7;

template <typename Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void run_clean(benchmark::State& state, const manyrank::Options& options,
               const std::function<void(Rank&)>& body) {
  const manyrank::Report report = manyrank::run(options, body);
  if (report.findings.empty() && report.warnings.empty()) return;
  const std::string text = report.to_text();
  const char* const reason = text.c_str();  // older releases take no string
  state.SkipWithError(reason);
}

// Like gradients: normal, with a deviation of 0.01.
std::vector<std::byte> gradients(DataType type, std::size_t bytes, int seed) {
  constexpr std::size_t kPeriod = std::size_t{1} << 16U;
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(0, 0.01);
  std::vector<std::byte> data(bytes);
  for (std::size_t at = 0; at < std::min(bytes, kPeriod); at += size_of(type)) {
    const auto bits = to_element(type, normal(random));
    std::memcpy(&data[at], &bits, size_of(type));
  }
  for (std::size_t at = kPeriod; at < bytes; at += kPeriod) {
    std::memcpy(&data[at], data.data(), std::min(kPeriod, bytes - at));
  }
  return data;
}

void all_reduce(benchmark::State& state, Host host, std::size_t bytes, DataType type,
                ncclRedOp_t op) {
  const int calls = bytes == kSmall ? 2000 : 1;
  for ([[maybe_unused]] auto iteration : state) {
    std::vector<double> times;
    run_clean(state, {.ranks = kRanks, .host = host}, [&](Rank& rank) {
      const std::byte* const in = rank.upload(gradients(type, bytes, rank.index()));
      std::byte* const out = rank.upload(std::vector<std::byte>(bytes));
      const auto call = [&](std::size_t count) {
        ncclAllReduce(in, out, count, static_cast<ncclDataType_t>(type), op, rank.comm(),
                      rank.stream());
        rank.synchronize();
      };
      for (int round = 0; round < kRounds; ++round) {
        call(1);
        const double time = seconds_of([&] {
          for (int i = 0; i < calls; ++i) call(bytes / size_of(type));
        });
        if (rank.index() == 0) times.push_back(time / calls);
      }
    });
    state.SetIterationTime(median(times));
  }
}

void copy_on_two_threads(benchmark::State& state) {
  const std::vector from(kRanks, gradients(DataType::float32, kLarge, 0));
  std::vector to(kRanks, std::vector<std::byte>(kLarge));
  const auto copy_half = [&](int first) {
    for (int rank = first; rank < kRanks; rank += 2)
      std::memcpy(to[rank].data(), from[rank].data(), kLarge);
  };
  for ([[maybe_unused]] auto iteration : state) {
    std::vector<double> times(kRounds);
    for (double& time : times) {
      time = seconds_of([&] {
        const std::jthread other(copy_half, 1);
        copy_half(0);
      });
      benchmark::ClobberMemory();
    }
    state.SetIterationTime(median(times));
  }
}

// A whole job: each layer has tensor parallelism's four all-reduces and FSDP's two all-gathers and
// reduce-scatter, and each microbatch passes along the pipeline and back.
void step_on_mesh(benchmark::State& state) {
  constexpr int kTensor = 8;
  constexpr int kStages = 16;
  constexpr int kLayers = 2;
  constexpr int kMicrobatches = 2;
  constexpr std::size_t kCount = 1024;
  const auto ranks = static_cast<int>(state.range(0));
  const std::size_t shard = kCount / (ranks / kTensor / kStages);
  const auto step = [&](Rank& rank) {
    const int lane = rank.index() % kTensor;
    const int stage = rank.index() / kTensor % kStages;
    const int replica = rank.index() / kTensor / kStages;
    ncclComm_t tensor = nullptr;
    ncclComm_t pipeline = nullptr;
    ncclComm_t data = nullptr;
    ncclCommSplit(rank.comm(), rank.index() / kTensor, lane, &tensor, nullptr);
    ncclCommSplit(rank.comm(), replica * kTensor + lane, stage, &pipeline, nullptr);
    ncclCommSplit(rank.comm(), stage * kTensor + lane, replica, &data, nullptr);
    float* const activations = rank.upload(std::vector<float>(kCount));
    float* const weights = rank.upload(std::vector<float>(kCount));
    float* const own = rank.upload(std::vector<float>(shard));
    cudaStream_t stream = rank.stream();
    for (const int way : {1, -1}) {
      const auto is_stage = [&](int other) { return other >= 0 && other < kStages; };
      for (int microbatch = 0; microbatch < kMicrobatches; ++microbatch) {
        if (is_stage(stage - way))
          ncclRecv(activations, kCount, ncclFloat, stage - way, pipeline, stream);
        for (int layer = 0; layer < kLayers; ++layer) {
          if (microbatch == 0) ncclAllGather(own, weights, shard, ncclFloat, data, stream);
          for (int half = 0; half < 2; ++half) {
            ncclAllReduce(activations, activations, kCount, ncclFloat, ncclSum, tensor, stream);
          }
          if (way < 0 && microbatch == kMicrobatches - 1)
            ncclReduceScatter(weights, own, shard, ncclFloat, ncclAvg, data, stream);
        }
        if (is_stage(stage + way))
          ncclSend(activations, kCount, ncclFloat, stage + way, pipeline, stream);
      }
    }
    ncclAllReduce(own, own, 1, ncclFloat, ncclSum, rank.comm(), stream);  // the gradient's norm
    rank.synchronize();
  };
  for ([[maybe_unused]] auto iteration : state) {
    const manyrank::Options options{.ranks = ranks, .nodes = ranks / kTensor, .host = Host::fibers};
    state.SetIterationTime(seconds_of([&] { run_clean(state, options, step); }));
  }
}

// The arguments are the steps, the tensor's KiB and the communicators, whose making is timed too.
void growth(benchmark::State& state) {
  double time = 0;
  const auto job = [&](Rank& rank) {
    const std::size_t count = state.range(1) * 1024 / sizeof(float);
    float* const data = rank.upload(std::vector<float>(count));
    ncclAllReduce(data, data, 1, ncclFloat, ncclSum, rank.comm(), rank.stream());
    rank.synchronize();
    std::vector<ncclComm_t> comms(state.range(2));
    const double own = seconds_of([&] {
      for (ncclComm_t& comm : comms) ncclCommSplit(rank.comm(), 0, 0, &comm, nullptr);
      for (int step = 0; step < state.range(0); ++step) {
        for (ncclComm_t comm : comms)
          ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, rank.stream());
        rank.synchronize();
      }
    });
    if (rank.index() == 0) time = own;
  };
  for ([[maybe_unused]] auto iteration : state) {
    run_clean(state, {.ranks = kRanks, .host = Host::fibers}, job);
    state.SetIterationTime(time);
  }
}

// Each takes its own median, or is a whole job.
#define MANYRANK_ONCE Iterations(1)->UseManualTime()->Unit(benchmark::kMicrosecond)

BENCHMARK(copy_on_two_threads)->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, float32_sum, Host::threads, kLarge, DataType::float32, ncclSum)
    ->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, bfloat16_sum, Host::threads, kLarge, DataType::bfloat16, ncclSum)
    ->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, bfloat16_avg, Host::threads, kLarge, DataType::bfloat16, ncclAvg)
    ->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, float16_sum, Host::threads, kLarge, DataType::float16, ncclSum)
    ->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, float16_avg, Host::threads, kLarge, DataType::float16, ncclAvg)
    ->MANYRANK_ONCE;
BENCHMARK_CAPTURE(all_reduce, small, Host::fibers, kSmall, DataType::float32, ncclSum)
    ->MANYRANK_ONCE;
BENCHMARK(step_on_mesh)->Arg(1024)->Arg(16384)->MANYRANK_ONCE;
BENCHMARK(growth)
    ->Args({10000, 1, 1})
    ->Args({100000, 1, 1})
    ->Args({10, 16384, 1})
    ->Args({10, 163840, 1})
    ->Args({10, 1, 500})
    ->Args({10, 1, 5000})
    ->MANYRANK_ONCE;

}  // namespace

BENCHMARK_MAIN();
