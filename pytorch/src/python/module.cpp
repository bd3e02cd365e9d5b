// The Python module that manyrank.torch_compat builds on. Nothing here is public.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "device/allocator.h"
#include "device/generator.h"
#include "device/install.h"
#include "device/runtime.h"
#include "device/trail.h"
#include "manyrank/sim/os.h"
#include "parity/noise.h"
#include "python/distributed_module.h"
#include "python/graph_module.h"
#include "python/hang_module.h"
#include "python/host_module.h"
#include "python/memory_module.h"
#include "python/parity_module.h"
#include "python/python_runtime.h"
#include "python/training_module.h"

namespace manyrank::pytorch {
namespace {

// The rank that a launcher has given to this process, and not to those that it forks.
struct {
  pid_t process = 0;
  int rank = 0;
} launched;

// A pipe or a careless script may hide the launcher's own status.
void report_early_exit(int status) {
  try {
    job_context().post(
        sim::Flag{sim::FindingKind::nothing_checked,
                  " ended before using a device, so nothing of that launch was checked",
                  {{{}, c10::str("exited with status ", status), launched.rank}},
                  "See its output above.",
                  /*is_warning=*/true});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job is gone
  }
}

void report_exit(int status) {
  if (status != 0 && launched.process == getpid() && job_context_if_joined() == nullptr)
    report_early_exit(status);
  if (sim::Context* const context = job_context_if_joined()) {
    trail::flush();
    context->flush();
    context->post(sim::Exit{.number = status});
  }
}

void bind_job(py::module_& module) {
  py::enum_<FileGrade>(module, "FileGrade")
      .value("framework", FileGrade::framework)
      .value("library", FileGrade::library)
      .value("user", FileGrade::user);

  py::enum_<Hardware>(module, "Hardware")
      .value("virtual_devices", Hardware::virtual_devices)
      .value("emulated_gpu", Hardware::emulated_gpu)
      .value("real_card", Hardware::real_card);

  module.def("install", [module](PythonRuntime::Prefixes prefixes, Hardware hardware) mutable {
    const auto language = std::make_shared<PythonRuntime>(std::move(prefixes));
    choose_hardware(hardware);
    if (hardware != Hardware::real_card) {
      install_devices();
      install_ddp_timer();
    }
    sim::os::at_exit(&report_exit);
    bind_hang_causes(module, language);
    module.def("caller_site", [language] {
      const sim::Site site = language->caller().site;
      return py::make_tuple(py::bytes(site.file), site.line);
    });
    module.def("call_at", [](std::string file, int line, const py::function& function) {
      PythonRuntime::call_at({std::move(file), line}, function);
    });
    module.def("move_to_job", [language](std::string server, int devices, int node) {
      configure({std::move(server), devices, node}, language);
    });
    module.def("count_idle_threads_with", [language](py::object count) {
      language->count_idle_threads_with(std::move(count));
    });
    module.def("take_turns_with", [language](py::object leave, py::object enter) {
      language->take_turns_with(std::move(leave), std::move(enter));
    });
    return py::cpp_function(
        [language](const std::string& file) { return static_cast<int>(language->grade(file)); });
  });
  module.def("become_rank", &become_rank);
  module.def("has_joined", [] { return job_context_if_joined() != nullptr; });
  module.def("identify", [](std::string world, int rank, int size) {
    job_context().post(sim::Identify{std::move(world), rank, size});
  });
  module.def("leave_world",
             [](std::string world) { job_context().post(sim::LeaveWorld{std::move(world)}); });
  module.def("note_unchecked",
             [](std::string group) { job_context().post(sim::NoteUnchecked{std::move(group)}); });
  module.def("notice", [](std::string text) { job_context().post(sim::Notice{std::move(text)}); });
  module.def("report_failure", [](std::string_view kind, std::string error, std::string file,
                                  int line, std::string traceback) {
    job_context().flush();
    job_context().post(sim::Fail{
        sim::kind_named(kind), std::move(error), {std::move(file), line}, std::move(traceback)});
  });
  // This module's pybind11 is torch's, and may not share its translators with manyrank._core.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const sim::InternalError& error) {
      PyErr_SetString(py::module_::import("manyrank._core").attr("InternalError").ptr(),
                      error.what());
    }
  });
  module.def("begin_exit", [] {
    trail::flush();
    job_context().post(sim::BeginExit{});
  });
  module.def("report_early_exit_as", [](int rank) { launched = {getpid(), rank}; });
  module.def("report_exit", &report_exit);
  module.def("flag", [](std::string_view kind, std::string headline,
                        const std::vector<std::tuple<int, std::string, int, std::string>>& rows,
                        std::string advice) {
    sim::Flag flag{sim::kind_named(kind), std::move(headline), {}, std::move(advice)};
    for (const auto& [rank, file, line, what] : rows)
      flag.rows.push_back({job_context().intern({file, line}), what, rank});
    job_context().flag(std::move(flag));
  });
  module.def("declare_group", [](std::string world, int rank, int size, std::vector<int> members,
                                 bool needs_outsiders, bool may_share_name) {
    job_context().post(sim::DeclareGroup{{std::move(world), rank, size},
                                         std::move(members),
                                         job_context().caller_site(),
                                         needs_outsiders,
                                         may_share_name});
  });
  module.def("inject", [](std::string_view kind, std::uint64_t at) {
    const sim::Fault::Kind fault = sim::Fault::kind_named(kind);
    if (fault == sim::Fault::Kind::oom && is_on_card()) {
      throw std::invalid_argument("on the GPU, PyTorch's allocations cannot be made to fail");
    }
    job_context().inject(fault, at);
  });
  module.def("pause", [](int change) { job_context().post(sim::Pause{change}); });
  module.def("take_turn", [] { job_context().take_turn(); });
  module.def("offer_stack", [](int thread) { return job_context().offer_stack(thread); });
  // Through a context of its own, since the process may never become a rank, or may fork first.
  module.def("offer_stack_as", [](int rank) {
    static auto* const context = new std::shared_ptr(join_as(-1, 0));
    const int file = (*context)->offer_stack(getpid());
    (*context)->post(sim::OfferStack{getpid(), getpid(), rank});
    return file;
  });
  module.attr("STACK_SIGNAL") = sim::os::stack_signal();
  // For the rest of the process, since its tensors may outlive the thread.
  module.def("become_thread_rank",
             [](int rank, int node, int devices) { new ThreadRank(join_as(rank, node), devices); });
}

// Collects what the context hears of while a function runs, for tests of the access reports.
auto accesses_during(const py::function& body) {
  std::vector<std::tuple<std::string, std::int64_t, std::uint64_t, std::uint64_t, bool>> heard;
  device_context().observe([&](sim::Stream stream, std::string_view what, auto accesses) {
    for (const sim::Access& access : accesses) {
      heard.emplace_back(what, stream.index, static_cast<std::uint64_t>(access.begin), access.size,
                         access.writes);
    }
  });
  const auto stop = c10::make_scope_exit([] { device_owner().observe({}); });
  body();
  return heard;
}

// For a kernel that Python runs itself. Each access is an address, a size and whether it writes.
void announce(const std::string& name, c10::DeviceIndex device,
              const std::vector<std::tuple<std::uint64_t, std::uint64_t, bool>>& given) {
  std::vector<sim::Access> accesses;
  accesses.reserve(given.size());
  for (const auto& [begin, size, writes] : given) {
    accesses.push_back({sim::Address{begin}, size, writes});
  }
  const sim::TensorWork work = device_context().begin_work();
  device_context().access(current_stream(device), name, accesses);
}

// The first address, the size and the device of the live block that holds an address.
using Block = std::tuple<std::uint64_t, std::size_t, int>;
std::optional<Block> block_of(std::uint64_t address) {
  return device_owner().with_memory([&](const sim::DeviceMemory& memory) -> std::optional<Block> {
    const std::span<const std::byte> block =
        memory.block_of(sim::pointer_at(sim::Address{address}));
    if (block.empty()) return std::nullopt;
    return Block{static_cast<std::uint64_t>(sim::address_of(block.data())), block.size(),
                 memory.device_of(block.data())};
  });
}

void bind_device(py::module_& module) {
  module.def("route_new_ops", [](const py::function& define) { route_new_ops(define); });
  module.def("unknown_listed_ops", [] {
    std::vector<std::string> unknown = unknown_listed_ops();
    std::ranges::move(parity::unknown_noisy_ops(), std::back_inserter(unknown));
    return unknown;
  });
  module.def("device_count", &device_count);
  module.def("fix_visible_devices", &fix_visible_devices);
  module.def("device_memory", [] { return job_context().topology().device_memory; });
  module.def("initialize", [] { device_context(); });
  module.def("is_in_bad_fork", &is_in_bad_fork);
  module.def("default_generator",
             [](c10::DeviceIndex device) { return default_generator(device); });
  module.def("resize_storage", torch::wrap_pybind_function(&resize_storage));
  module.def("set_memory_limit", [](c10::DeviceIndex device, std::uint64_t bytes) {
    device_owner().with_memory(
        [&](sim::DeviceMemory& memory) { memory.set_limit(resolve_device(device), bytes); });
  });
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    return reinterpret_cast<THPEvent*>(start.ptr())
        ->event.elapsedTime(reinterpret_cast<THPEvent*>(end.ptr())->event);
  });
  module.def("sync_debug_mode",
             [] { return static_cast<int>(rank_globals().sync_debug_mode.load()); });
  module.def("set_sync_debug_mode", [](int mode) {
    if (mode < 0 || mode > static_cast<int>(SyncDebugMode::error)) {
      throw std::runtime_error("invalid value of debug_mode, expected one of 0,1,2");
    }
    rank_globals().sync_debug_mode = static_cast<SyncDebugMode>(mode);
  });
  module.def("stream_priority", &priority_of_stream);
  module.def("announce", &announce);
  module.def("block_of", &block_of);
  module.def("accesses_during", &accesses_during);
}

}  // namespace
}  // namespace manyrank::pytorch

PYBIND11_MODULE(manyrank_torch, module) {
  manyrank::pytorch::bind_job(module);
  manyrank::pytorch::bind_device(module);
  manyrank::pytorch::bind_memory(module);
  manyrank::pytorch::bind_graphs(module);
  manyrank::pytorch::bind_host(module);
  manyrank::pytorch::bind_distributed(module);
  manyrank::pytorch::bind_host_calls(module);
  manyrank::pytorch::bind_parity(module);
  manyrank::pytorch::bind_training(module);
}
