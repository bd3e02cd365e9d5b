// transformer --ranks 8 --pp 2 --tp 2 --zero 3 --check records
// torchrun --nproc-per-node 8 --no-python transformer --comm gloo --pp 2 --tp 2 --zero 3

#include <ATen/ops/zeros.h>

#include <iostream>
#include <numeric>

#include "manyrank/parallel/cluster.h"
#include "manyrank/torch.h"
#include "train.h"

namespace transformer {
namespace {

namespace parallel = manyrank::parallel;
namespace parity = manyrank::parity;

void train_and_print(const Settings& settings, const parallel::World& world) {
  std::optional<parity::TensorRecorder> recorder;
  if (!settings.check.empty()) recorder.emplace(parity::Errand{settings.check}, world.rank);
  int step = 0;
  for (const double loss : train(settings, world, recorder ? &*recorder : nullptr)) {
    std::cout << c10::str("step ", ++step, ": loss ", loss, "\n") << std::flush;
  }
}

// Parity judges each step alone. The last line shows how far the two runs drift when left free.
int compare_with_one_device(const Settings& settings, at::Device device) {
  const auto alone = [&](parity::TensorRecorder& recorder) {
    train_alone(settings, device, recorder);
  };
  const parity::Verdict verdict = parity::check(settings.check, alone);
  std::cout << verdict.to_text();
  if (!verdict.passed()) return 3;
  const parity::ScratchFolder scratch;
  parity::TensorRecorder recorder({scratch.path()}, 0);
  alone(recorder);
  std::cout << "parameters differ from one device's by at most "
            << parity::largest_gap(settings.check, scratch.path()) << '\n';
  return 0;
}

int simulate(const Settings& settings) {
  const manyrank::Report report =
      manyrank::run_torch({.ranks = settings.ranks}, [&](manyrank::TorchRank& rank) {
        const auto new_group = [&](const std::vector<int>& ranks) { return rank.new_group(ranks); };
        train_and_print(settings, {rank.index(), rank.size(), rank.device(), new_group});
      });
  std::cerr << report.to_text();
  if (report.exit_status() != 0 || settings.check.empty()) return report.exit_status();
  return compare_with_one_device(settings, at::kCPU);
}

int join_processes(Settings settings) {
  const parallel::World world =
      settings.comm == "gloo" ? parallel::join_gloo() : parallel::join_nccl();
  settings.ranks = world.size;
  std::vector<int> everyone(world.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  const parallel::Group all(world.new_group(everyone));
  train_and_print(settings, world);
  // Nobody leaves, or reads the records, before all have finished.
  const at::Tensor nothing = at::zeros({1}, world.device);
  all.all_reduce(nothing).wait();
  nothing.cpu();
  all.backend()->shutdown();
  return world.rank == 0 && !settings.check.empty()
             ? compare_with_one_device(settings, world.device)
             : 0;
}

int run(const std::vector<std::string>& words) {
  if (std::ranges::count(words, "--help") != 0) {
    std::cout << kUsage;
    return 0;
  }
  const Settings settings = Settings::parse(words);
  (void)settings.pipeline_schedule();
  if (settings.comm != "sim") return join_processes(settings);
  (void)settings.mesh();
  return simulate(settings);
}

}  // namespace
}  // namespace transformer

int main(int count, char** words) {
  try {
    return transformer::run({words + 1, words + count});
  } catch (const std::invalid_argument& error) {
    std::cerr << c10::str("transformer: ", error.what(), "\n");
    return 2;
  } catch (const std::exception& error) {
    std::cerr << c10::str("transformer: ", error.what(), "\n");
    return 1;
  }
}
