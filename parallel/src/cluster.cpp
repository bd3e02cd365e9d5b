#include "manyrank/parallel/cluster.h"

#include <charconv>
#include <cstdlib>
#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "real_nccl.h"
#include "require.h"

namespace manyrank::parallel {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
};

// torchrun and mpirun may run inside a Slurm job, whose variables then count nodes.
constexpr std::array<Launcher, 4> kLaunchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
}};

std::string text_in(const char* variable) {
  const char* const value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

int integer_in(const char* variable, int lowest, int highest) {
  const std::string text = text_in(variable);
  int number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  require(parsed.ec == std::errc() && parsed.ptr == text.data() + text.size() && number >= lowest &&
              number <= highest,
          variable, " must be a number from ", lowest, " to ", highest, ", not '", text, "'");
  return number;
}

struct Seat {
  int rank;
  int size;
  int local_rank;
};

Seat find_seat() {
  for (const Launcher& launcher : kLaunchers) {
    if (text_in(launcher.rank).empty() || text_in(launcher.local_rank).empty()) continue;
    const int size = integer_in(launcher.size, 1, 1 << 20);
    return {integer_in(launcher.rank, 0, size - 1), size,
            integer_in(launcher.local_rank, 0, size - 1)};
  }
  throw std::invalid_argument(
      "this process has no rank: start it with torchrun --no-python, mpirun or srun");
}

StorePtr meet(const Seat& seat) {
  const std::string address = text_in("MASTER_ADDR");
  require(!address.empty(), "set MASTER_ADDR and MASTER_PORT, to rank 0's host and a free port");
  c10d::TCPStoreOptions options;
  options.port = integer_in("MASTER_PORT", 1, UINT16_MAX);
  options.isServer = seat.rank == 0 && text_in("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = seat.size;
  return c10::make_intrusive<c10d::PrefixStore>(
      "parallel/" + text_in("TORCHELASTIC_RESTART_COUNT"),
      c10::make_intrusive<c10d::TCPStore>(address, options));
}

World join(const Seat& seat, c10::Device device,
           const std::function<BackendPtr(const StorePtr&, int rank, int size)>& make) {
  const auto made = std::make_shared<std::map<std::vector<int>, int>>();
  const auto new_group = [=, store = meet(seat)](const std::vector<int>& ranks) {
    const auto own = std::ranges::find(ranks, seat.rank);
    require(own != ranks.end(), "rank ", seat.rank, " is not among the group's ranks");
    const std::string name = c10::str(c10::ArrayRef(ranks), (*made)[ranks]++);
    return make(c10::make_intrusive<c10d::PrefixStore>(name, store),
                static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()));
  };
  return {seat.rank, seat.size, device, new_group};
}

}  // namespace

World join_gloo() {
  using Gloo = c10d::ProcessGroupGloo;
  return join(find_seat(), c10::kCPU, [](const StorePtr& store, int rank, int size) -> BackendPtr {
    const std::string interface = text_in("GLOO_SOCKET_IFNAME");
    auto options = Gloo::Options::create();
    options->devices = {interface.empty() ? Gloo::createDefaultDevice()
                                          : Gloo::createDeviceForInterface(interface)};
    return c10::make_intrusive<Gloo>(store, rank, size, options);
  });
}

World join_nccl() {
  const Seat seat = find_seat();
  const c10::Device gpu = select_gpu(seat.local_rank);
  return join(seat, gpu, [gpu](const StorePtr& store, int rank, int size) {
    return make_nccl(store, rank, size, gpu);
  });
}

}  // namespace manyrank::parallel
