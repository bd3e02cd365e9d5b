#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <numeric>

#include "device/generator.h"
#include "device/install.h"
#include "device/runtime.h"
#include "distributed/nccl_backend.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/code_site.h"
#include "manyrank/sim/local_job.h"
#include "manyrank/torch.h"
#include "threads/native_kernels.h"

namespace manyrank {
namespace {

constexpr const char* kWorld = "threads";

class LibTorchRuntime final : public sim::LanguageRuntime {
 public:
  Caller caller() override { return {site(false)}; }
  sim::Site site(bool /*while_freeing*/) override {
    return sim::site_outside({"libtorch", "libc10", "libmanyrank", "libstdc++"});
  }
  bool is_in_backward() override { return torch::autograd::get_current_graph_task_id() >= 0; }
};

// The job must outlive the context, which a tensor may keep beyond the run.
struct RankInJob {
  std::shared_ptr<sim::LocalJob> job;
  sim::Context context;

  RankInJob(const std::shared_ptr<sim::LocalJob>& host, int rank)
      : job(host), context(host->join(rank), std::make_shared<LibTorchRuntime>()) {}
};

void call_body(const std::function<void(TorchRank&)>& body, TorchRank& rank) {
  try {
    body(rank);
  } catch (const c10::OutOfMemoryError& error) {
    throw sim::OutOfMemory(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

sim::MemoryStats stats_of(c10::Device device) {
  return pytorch::job_context().with_memory(
      [&](sim::DeviceMemory& memory) { return memory.stats(device.index()); });
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> TorchRank::new_group(const std::vector<int>& ranks) {
  const auto own = std::ranges::find(ranks, index_);
  TORCH_CHECK_VALUE(own != ranks.end(), "rank ", index_, " is not among the group's ranks");
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && std::ranges::count(ranks, rank) == 1, "rank ",
                      rank, " is not one of ", size_, " ranks, or is listed twice");
  }
  pytorch::GroupIdentity identity{c10::str(c10::ArrayRef(ranks), groups_made_[ranks]++),
                                  std::ssize(ranks) == size_ ? "" : pytorch::group_title(ranks),
                                  kWorld,
                                  ranks,
                                  static_cast<int>(own - ranks.begin()),
                                  static_cast<int>(ranks.size())};
  return c10::make_intrusive<pytorch::NcclBackend>(
      std::move(identity), c10::make_intrusive<c10d::Backend::Options>("nccl"));
}

const c10::intrusive_ptr<c10d::Backend>& TorchRank::world() {
  if (world_) return world_;
  std::vector<int> all(size_);
  std::iota(all.begin(), all.end(), 0);
  return world_ = new_group(all);
}

void TorchRank::with_seed(std::uint64_t seed, const std::function<void()>& build) const {
  static std::mutex turn;
  const std::lock_guard lock(turn);
  for (at::Generator generator :
       {at::detail::getDefaultCPUGenerator(), pytorch::default_generator(device_.index())}) {
    const std::lock_guard own(generator.mutex());
    generator.set_current_seed(seed);
  }
  build();
}

void TorchRank::inject(Fault::Kind kind, std::uint64_t at) const {
  pytorch::job_context().inject(kind, at);
}

std::int64_t TorchRank::memory_allocated() const { return stats_of(device_).bytes.current; }
std::int64_t TorchRank::max_memory_allocated() const { return stats_of(device_).bytes.peak; }

void TorchRank::reset_peak_memory() const {
  pytorch::job_context().with_memory(
      [&](sim::DeviceMemory& memory) { memory.stats(device_.index()).reset_peaks(); });
}

Report run_torch(const Options& options, const std::function<void(TorchRank&)>& body) {
  if (options.host != Host::threads) {
    throw std::invalid_argument("LibTorch ranks are threads: its state is kept for each thread");
  }
  if (options.on == On::gpu) throw std::invalid_argument("LibTorch ranks cannot share a GPU");
  const sim::Topology topology = topology_for(options);
  static std::once_flag installed;
  std::call_once(installed, [] {
    pytorch::install_devices();
    pytorch::install_native_kernels();
  });
  return run_jobs(options, [&](const Controls& controls) {
    const auto job = std::make_shared<sim::LocalJob>(topology, fakecomm::make_network(),
                                                     options.timeout_seconds, controls);
    sim::run_threads(*job, options.ranks, [&](int index) {
      const auto entry = std::make_shared<RankInJob>(job, index);
      pytorch::ThreadRank thread_rank({entry, &entry->context});
      thread_rank.globals.profile = options.profile;
      entry->context.post(sim::Identify{kWorld, index, options.ranks});
      entry->context.offer_stack();
      const auto device = static_cast<c10::DeviceIndex>(index % topology.devices_per_node);
      pytorch::set_current_device(device);
      const bool passed = sim::run_rank(entry->context, index, [&](sim::Context&, int) {
        pytorch::device_context();
        TorchRank rank(index, options.ranks, {c10::kCUDA, device});
        call_body(body, rank);
      });
      entry->context.post(sim::Exit{.number = passed ? 0 : 1});
    });
    return job->report();
  });
}

Report check_parity(const Options& options, const Training& training, const Training& reference) {
  if (options.explore != 0)
    throw std::invalid_argument("parity records one run, so it cannot explore");
  const parity::ScratchFolder scratch;
  const auto record = [](const Options& job, const Training& body, const parity::Errand& errand) {
    return run_torch(job, [&](TorchRank& rank) {
      parity::TensorRecorder recorder(errand, rank.index());
      body(rank, recorder);
    });
  };
  Options alone = options;
  alone.ranks = alone.nodes = 1;
  alone.controls = options.controls.rules_only();
  alone.device_memory = std::max(options.device_memory, Options().device_memory);
  const auto run_reference = [&](const parity::Errand& errand) {
    const Report report = record(alone, reference, errand);
    return report.findings.empty() ? "" : to_text(report.findings.front());
  };
  Report report = record(options, training, {scratch.path() / "run"});
  parity::check(scratch.path() / "run", scratch.path(), {run_reference}, report.exit_status() != 0)
      .add_to(report, options.controls.rules());
  return report;
}

}  // namespace manyrank
