#include "device/runtime.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "device/graph_pool.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/local_job.h"
#include "manyrank/sim/visible_devices.h"

namespace manyrank::pytorch {
namespace {

constexpr std::int64_t kPoolSize = 32;
// Between the first streams of two pools. The private streams follow the first pool.
constexpr std::int64_t kPoolDistance = 1'000'000;

struct Process {
  JobAddress address;
  std::shared_ptr<sim::LanguageRuntime> language;
  std::thread::id main_thread = std::this_thread::get_id();
  std::mutex joining;
  // Never destroyed: tensors are freed until the very end of the process.
  std::atomic<sim::Context*> context = nullptr;
  sim::Context* early_context = nullptr;
  Hardware hardware{};
  std::atomic<sim::Context*> emulated_gpu = nullptr;
  std::atomic<bool> used_devices = false;
  bool bad_fork = false;
  RankGlobals globals;

  std::mutex counting;
  std::map<std::uint64_t, bool> counted_threads{{pthread_self(), true}};

  // The contexts of thread ranks. One that has ended stays until its last tensor is freed.
  std::mutex thread_ranks_mutex;
  std::map<std::shared_ptr<sim::Context>, bool> has_ended;
  std::atomic<int> thread_rank_devices = 0;
};

Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

// Tells the engine about a second thread for as long as that thread lives.
class ThreadPresence {
 public:
  ThreadPresence() : counted_(std::this_thread::get_id() != process().main_thread) {
    if (!counted_) return;
    job_context().post(sim::CountThread{+1});
    const std::lock_guard lock(process().counting);
    process().counted_threads[pthread_self()] = false;
  }
  ThreadPresence(const ThreadPresence&) = delete;
  ThreadPresence& operator=(const ThreadPresence&) = delete;
  ~ThreadPresence() {
    sim::Context* const context = job_context_if_joined();
    if (!counted_ || context == nullptr) return;
    context->post(sim::CountThread{-1});
    const std::lock_guard lock(process().counting);
    process().counted_threads.erase(pthread_self());
  }

 private:
  bool counted_;
};

thread_local ThreadRank* thread_rank = nullptr;
thread_local bool frees_for_another = false;
thread_local c10::DeviceIndex thread_device = 0;
thread_local std::array<std::int64_t, sim::kMaxDevicesPerNode> thread_streams{};

void count_this_thread() {
  if (thread_rank != nullptr) return;
  static thread_local const ThreadPresence presence;
}

// The parent's context is not the child's to use or to free: its memory is shared.
void forget_parent() {
  Process& self = process();
  self.context = nullptr;
  self.early_context = nullptr;
  self.emulated_gpu = nullptr;
  self.thread_rank_devices = 0;
  thread_rank = nullptr;
  self.address.rank.reset();
  self.main_thread = std::this_thread::get_id();
  self.bad_fork = self.used_devices;
  if (!self.bad_fork) self.counted_threads = {{pthread_self(), true}};
  self.globals.is_fixed = self.globals.context_knows = self.bad_fork;
}

bool holds_nothing(sim::Context& context) {
  return context.with_memory([](const sim::DeviceMemory& memory) { return memory.empty(); });
}

bool free_if_held(sim::Context& context, void* block) {
  if (!context.with_memory([&](const sim::DeviceMemory& memory) { return memory.holds(block); })) {
    return false;
  }
  context.free(static_cast<std::byte*>(block));
  return true;
}

}  // namespace

RankGlobals& rank_globals() {
  return thread_rank != nullptr ? thread_rank->globals : process().globals;
}

ThreadRank::ThreadRank(std::shared_ptr<sim::Context> own, std::optional<int> devices_on_node)
    : context(std::move(own)) {
  globals.devices_on_node = devices_on_node.value_or(context->topology().devices_per_node);
  globals.visible.resize(globals.devices_on_node);
  std::iota(globals.visible.begin(), globals.visible.end(), 0);
  globals.is_fixed = !devices_on_node;
  const std::lock_guard lock(process().thread_ranks_mutex);
  process().has_ended[context] = false;
  process().thread_rank_devices = context->topology().devices_per_node;
  thread_rank = this;
}

ThreadRank::~ThreadRank() {
  thread_rank = nullptr;
  const std::lock_guard lock(process().thread_ranks_mutex);
  process().has_ended[context] = true;
  if (holds_nothing(*context)) process().has_ended.erase(context);
}

bool ThreadRank::free(void* block) {
  if (process().thread_rank_devices == 0) return false;
  if (thread_rank != nullptr && free_if_held(*thread_rank->context, block)) return true;
  const std::lock_guard lock(process().thread_ranks_mutex);
  frees_for_another = true;
  const auto done = c10::make_scope_exit([] { frees_for_another = false; });
  auto& contexts = process().has_ended;
  for (auto entry = contexts.begin(); entry != contexts.end(); ++entry) {
    if (!free_if_held(*entry->first, block)) continue;
    if (entry->second && holds_nothing(*entry->first)) contexts.erase(entry);
    return true;
  }
  return false;
}

bool ThreadRank::is_freeing_for_another() { return frees_for_another; }

void configure(JobAddress address, std::shared_ptr<sim::LanguageRuntime> language) {
  process().globals.devices_on_node = address.devices;
  process().globals.is_fixed = false;
  process().address = std::move(address);
  process().language = std::move(language);
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, &forget_parent);
}

void choose_hardware(Hardware hardware) { process().hardware = hardware; }
bool is_on_card() { return process().hardware != Hardware::virtual_devices; }

void become_rank(int rank, int node, int devices) {
  process().globals.devices_on_node = devices;
  process().address.rank = rank;
  process().address.node = node;
}

std::shared_ptr<sim::Context> join_as(int rank, int node) {
  return std::make_shared<sim::Context>(sim::join_job(process().address.server, node, rank),
                                        process().language);
}

int device_count() {
  if (is_on_card()) return 1;
  if (thread_rank == nullptr && process().thread_rank_devices != 0)
    return process().thread_rank_devices;
  const RankGlobals& globals = rank_globals();
  return static_cast<int>(globals.is_fixed ? globals.visible.size()
                                           : sim::visible_devices(globals.devices_on_node).size());
}

const std::vector<int>& fix_visible_devices() {
  RankGlobals& globals = rank_globals();
  const std::lock_guard lock(globals.mutex);
  if (!globals.is_fixed)
    globals.visible = is_on_card() ? std::vector{0} : sim::visible_devices(globals.devices_on_node);
  globals.is_fixed = true;
  return globals.visible;
}

sim::Context* job_context_if_joined() {
  return thread_rank != nullptr ? thread_rank->context.get() : process().context.load();
}

sim::Context& early_context() {
  Process& self = process();
  if (sim::Context* const context = job_context_if_joined()) return *context;
  TORCH_CHECK(
      !self.address.server.empty() && self.thread_rank_devices == 0,
      "This thread is no rank, so it cannot use manyrank's devices. When ranks are threads, "
      "a thread that one of them starts is not part of it.");
  TORCH_CHECK(!self.bad_fork,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
              "you must use the 'spawn' start method");
  const std::lock_guard lock(self.joining);
  if (self.early_context == nullptr) {
    const JobAddress& address = self.address;
    self.early_context =
        new sim::Context(sim::join_job(address.server, address.node, address.rank), self.language);
  }
  return *self.early_context;
}

sim::Context& job_context() {
  if (sim::Context* const context = job_context_if_joined()) return *context;
  return *(process().context = &early_context());
}

sim::Context& active_context() {
  sim::Context& context = job_context();
  if (!rank_globals().context_knows && !is_on_card()) {
    const std::vector<int>& visible = fix_visible_devices();
    TORCH_CHECK(!visible.empty(), "No CUDA GPUs are available: CUDA_VISIBLE_DEVICES hides all");
    context.show_only(visible);
    rank_globals().context_knows = true;
  }
  process().used_devices.store(true, std::memory_order_relaxed);
  count_this_thread();
  // Autograd's device threads have no user frames, and the engine could not tell when they idle.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  return context;
}

sim::Context& calling_context() {
  sim::Context& context = job_context();
  count_this_thread();
  return context;
}

std::map<std::uint64_t, bool> counted_threads() {
  const std::lock_guard lock(process().counting);
  return process().counted_threads;
}

void note_call() {
  if (process().bad_fork) return;  // the lock may belong to a thread that was left behind
  const std::lock_guard lock(process().counting);
  const auto own = process().counted_threads.find(pthread_self());
  if (own != process().counted_threads.end()) own->second = true;
}

sim::Context* device_owner_if_any() {
  return is_on_card() ? process().emulated_gpu.load() : job_context_if_joined();
}

sim::Context& device_owner() {
  if (sim::Context* const owner = device_owner_if_any()) return *owner;
  sim::Context& context = job_context();
  if (!is_on_card()) return context;
  Process& self = process();
  const std::lock_guard lock(self.joining);
  if (self.emulated_gpu == nullptr) {
    // A job of its own, so that the engine cannot reach this memory, as it cannot a GPU's.
    auto* const job = new sim::LocalJob({}, fakecomm::make_network(), 0);
    self.emulated_gpu = new sim::Context(job->join(0), self.language);
  }
  return *self.emulated_gpu;
}

sim::Context& device_context() {
  sim::Context& context = active_context();
  return is_on_card() ? device_owner() : context;
}

bool is_thread_rank() { return thread_rank != nullptr; }
bool is_in_bad_fork() { return process().bad_fork; }

c10::DeviceIndex resolve_device(c10::DeviceIndex index) {
  if (index < 0) return thread_device;
  TORCH_CHECK(index < device_count(),
              "CUDA error: invalid device ordinal: there is no cuda:", static_cast<int>(index),
              ", because node ",
              thread_rank != nullptr ? thread_rank->context->node() : process().address.node,
              " has ", device_count(), " device(s)",
              std::getenv("CUDA_VISIBLE_DEVICES") != nullptr
                  ? " in CUDA_VISIBLE_DEVICES."
                  : ". Choose the device by local rank.");
  return index;
}

void set_current_device(c10::DeviceIndex index) noexcept {
  if (index >= 0) thread_device = index;
}

sim::Stream current_stream(c10::DeviceIndex device) {
  device = resolve_device(device);
  return {device, thread_streams.at(device)};
}

void set_current_stream(sim::Stream stream) { thread_streams.at(stream.device) = stream.index; }

void record_stream(const void* block, sim::Stream stream) {
  GraphPool::protect(block, stream);
  if (sim::Context* const context = device_owner_if_any()) context->record_stream(block, stream);
}

sim::Stream pooled_stream(c10::DeviceIndex device, int priority) {
  const int pool = -std::clamp(priority, 1 - kPriorities, 0);
  const std::int64_t taken = rank_globals().pooled_streams.at(pool)++;
  return {resolve_device(device), pool * kPoolDistance + 1 + taken % kPoolSize};
}

int priority_of_stream(std::int64_t index) { return -static_cast<int>(index / kPoolDistance); }

sim::Stream private_stream(c10::DeviceIndex device) {
  return {resolve_device(device), kPoolSize + ++rank_globals().private_streams};
}

}  // namespace manyrank::pytorch
