// The ambient state: each thread's Caller, and the session of a process that is in a job.

#include <fmt/format.h>
#include <pthread.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/dropin/session.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/code_site.h"
#include "manyrank/sim/hosting.h"
#include "manyrank/sim/os.h"
#include "manyrank/sim/output_files.h"
#include "manyrank/sim/visible_devices.h"

namespace manyrank::dropin {
namespace {

// Never destroyed: a program's static destructors still free device memory.
struct Process {
  std::mutex mutex;
  std::atomic<Session*> session = nullptr;
  std::string address;
  bool bad_fork = false;

  static Process& get() {
    static auto* const instance = new Process;
    return *instance;
  }
};

thread_local Caller* current_caller = nullptr;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

template <typename T>
T number_in(const char* name, T otherwise) {
  const std::string text = variable(name);
  if (text.empty()) return otherwise;
  T number{};
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size() || !(number >= 0)) {
    throw std::invalid_argument(fmt::format("{} must be a number, not '{}'", name, text));
  }
  return number;
}

// The variables are those of python/manyrank/settings.py.
std::string find_or_host_job() {
  if (const std::string job = variable("MANYRANK_JOB"); !job.empty()) {
    return job.substr(0, job.rfind(':'));
  }
  if (variable("MANYRANK_DEVICES").empty()) {
    throw NoDevices(
        "there are no devices: set MANYRANK_DEVICES, or use `manyrank exec` or manyrank::run");
  }
  sim::ServerOptions options{sim::Topology::for_ranks(number_in("MANYRANK_DEVICES", 1), 1)};
  if (const std::string size = variable("MANYRANK_MEMORY"); !size.empty()) {
    options.topology.device_memory = sim::parse_size(size);
  }
  options.topology.poison = variable("MANYRANK_POISON") != "0";
  options.stall_seconds = number_in("MANYRANK_TIMEOUT", options.stall_seconds);
  options.controls = sim::Controls::from_environment();
  std::string report = variable("MANYRANK_REPORT");
  if (!report.empty()) report = std::filesystem::absolute(report);
  sim::claim({report, options.controls.trace, options.controls.html}, sim::os::command_line());

  const std::string address = sim::host_until_exit(options, fakecomm::make_network(), report);
  setenv("MANYRANK_JOB", fmt::format("{}:{}", address, options.topology.devices()).c_str(), 1);
  return address;
}

Session& process_session() {
  Process& process = Process::get();
  if (Session* const session = process.session) return *session;
  if (process.bad_fork)
    throw NoDevices("a process cannot use devices if its parent did before fork");
  const std::lock_guard lock(process.mutex);
  if (process.session != nullptr) return *process.session;
  try {
    fakecomm::Profile profile = fakecomm::Profile::from_environment();
    process.address = find_or_host_job();
    sim::Membership membership = sim::join_job(process.address, number_in("MANYRANK_NODE", 0), {});
    // On the GPU the variable chooses the card. The job's name ends with this node's devices.
    const std::string job = variable("MANYRANK_JOB");
    const int on_node = std::stoi(job.substr(job.rfind(':') + 1));
    const std::vector<int> visible = sim::visible_devices(on_node);
    const bool on_gpu = membership.controls.on_gpu;
    if (visible.empty() && !on_gpu) throw NoDevices("CUDA_VISIBLE_DEVICES hides all devices");
    if (on_gpu) {
      membership.memory.move_to(std::make_shared<sim::CardShare>(sim::Card::get()));
    }
    auto* const session = new Session(std::move(membership), std::move(profile), {});
    if (!on_gpu) session->context().show_only(visible);
    session->context().post(sim::CountThread{-1});  // threads count themselves
    sim::os::write_stack_on_signal(session->context().offer_stack());
    process.session = session;
  } catch (const std::invalid_argument& error) {
    throw NoDevices(error.what());
  }
  pthread_atfork(nullptr, nullptr, [] {
    Process::get().bad_fork = true;
    Process::get().session = nullptr;
  });
  return *process.session;
}

// Registered when the library loads, so that it runs after the program's own exit handlers.
const bool kReportsExit = (sim::os::at_exit([](int status) {
                             if (current_caller != nullptr) report_open_group(*current_caller);
                             if (Session* const session = Process::get().session) {
                               session->context().flush();
                               session->context().post(sim::Exit{.number = status});
                             }
                             sim::finish_hosting(status);
                           }),
                           true);

// A key and no thread_local object, because the main thread's Caller must outlive exit().
Caller* new_thread_caller() {
  static const pthread_key_t key = [] {
    pthread_key_t created{};
    pthread_key_create(&created, [](void* value) {
      const std::unique_ptr<Caller> caller(static_cast<Caller*>(value));
      report_open_group(*caller);
      current_caller = nullptr;
      Session* const session = Process::get().session;
      if (caller->counted && session != nullptr) session->context().post(sim::CountThread{-1});
    });
    return created;
  }();
  if (pthread_getspecific(key) == nullptr) pthread_setspecific(key, new Caller);
  return static_cast<Caller*>(pthread_getspecific(key));
}

}  // namespace

Caller& Caller::current() {
  if (current_caller == nullptr) current_caller = new_thread_caller();
  return *current_caller;
}

Caller* Caller::exchange(Caller* caller) { return std::exchange(current_caller, caller); }

sim::Site Caller::site() const {
  return in_user_code ? sim::site_of_call(return_address) : sim::Site();
}

Session& Caller::session() { return rank_session != nullptr ? *rank_session : process_session(); }

bool Caller::is_on_gpu() const {
  if (rank_session != nullptr) return rank_session->context().card() != nullptr;
  static const bool is_asked_for =
      variable("MANYRANK_ON") == "gpu" &&
      !(variable("MANYRANK_JOB") + variable("MANYRANK_DEVICES")).empty();
  return is_asked_for;
}

void Caller::count_as_active() {
  if (rank_session != nullptr || counted) return;
  session().context().post(sim::CountThread{+1});
  counted = true;
}

std::string job_address() {
  if (Caller::current().rank_session != nullptr || Process::get().session == nullptr) return "";
  return Process::get().address;
}

}  // namespace manyrank::dropin
