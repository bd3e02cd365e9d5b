// The ambient state: each thread's Caller, and the session of a process that is in a job.

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/dropin/session.h"
#include "manyrank/fakecomm/nccl_log.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/code_site.h"
#include "manyrank/sim/hosting.h"
#include "manyrank/sim/job_setup.h"
#include "manyrank/sim/os.h"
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

// An error code would not do: a program that skips its tests when there is no GPU would pass.
sim::Settings settings_or_exit(const fakecomm::Profile& profile) {
  try {
    sim::Settings settings = sim::Settings::for_own_job(sim::os::command_line());
    if (!profile.like.empty()) fakecomm::read_nccl_log(profile.like);
    return settings;
  } catch (const std::invalid_argument& error) {
    constexpr int kUsageStatus = 2;
    std::cerr << "manyrank: " << error.what() << '\n';
    std::ignore = std::fflush(nullptr);
    std::_Exit(kUsageStatus);  // exit handlers could call CUDA, while this call has the lock
  }
}

sim::JobAddress find_or_host_job(const fakecomm::Profile& profile) {
  if (std::optional<sim::JobAddress> job = sim::JobAddress::from_environment()) return *job;
  if (!sim::is_own_job_requested()) {
    throw NoDevices(
        "there are no devices: set MANYRANK_DEVICES, or use `manyrank exec` or manyrank::run");
  }
  return sim::host_own_job(settings_or_exit(profile), fakecomm::make_network());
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
    const sim::JobAddress job = find_or_host_job(profile);
    process.address = job.server;
    sim::Membership membership = sim::join_job(job.server, job.node, {});
    // On the GPU, CUDA_VISIBLE_DEVICES chooses the real GPU and hides none of the job's devices.
    const std::vector<int> visible = sim::visible_devices(job.devices);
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

// This uses a pthread key, not a thread_local object, because the main thread's Caller must outlive
// exit().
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
  static const bool is_requested = sim::is_gpu_job_requested();
  return is_requested;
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
