#pragma once

// The calling thread's place in the job: its process's, unless the thread is a rank of its own.
// PyTorch's device interfaces are global, so this is too.

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "manyrank/fakecomm/profile.h"
#include "manyrank/sim/context.h"

namespace manyrank::pytorch {

class FlightRecorder;

struct JobAddress {
  std::string server;
  int devices = 0;  // of this node
  int node = 0;
  std::optional<int> rank;  // if the job's host has started this process as one
};

// What holds the tensors. On a card, real or emulated by a virtual device, the process has that one
// device, and the job sees only its calls.
enum class Hardware : std::uint8_t { virtual_devices, emulated_gpu, real_card };
// For good, before anything else.
void choose_hardware(Hardware hardware);
bool is_on_card();

// The numbers are those of torch.cuda.set_sync_debug_mode.
enum class SyncDebugMode : std::uint8_t { off = 0, warn = 1, error = 2 };

// A stream's priority is 0, or down to 1 - kPriorities for a higher one.
inline constexpr int kPriorities = 4;

// What a process would keep in globals, and so each thread rank keeps for itself.
struct RankGlobals {
  std::mutex mutex;
  std::vector<at::Generator> generators;  // by device; made at first need
  std::array<std::atomic<std::int64_t>, kPriorities> pooled_streams{};
  std::atomic<std::int64_t> private_streams = 0;
  int devices_on_node = 0;
  std::vector<int> visible;  // see fix_visible_devices()
  std::atomic<bool> is_fixed = false;
  std::atomic<bool> context_knows = false;
  std::atomic<SyncDebugMode> sync_debug_mode = SyncDebugMode::off;
  std::optional<fakecomm::Profile> profile;                  // if not the environment's
  std::optional<sim::AllocatorSettings> allocator_settings;  // read at first need
  std::shared_ptr<FlightRecorder> flight_recorder;           // made at first need
};
RankGlobals& rank_globals();

// Makes the calling thread a rank for as long as this lives.
class ThreadRank {
 public:
  // With `devices_on_node` it obeys CUDA_VISIBLE_DEVICES, as a process would.
  explicit ThreadRank(std::shared_ptr<sim::Context> context,
                      std::optional<int> devices_on_node = {});
  ThreadRank(const ThreadRank&) = delete;
  ThreadRank& operator=(const ThreadRank&) = delete;
  ~ThreadRank();

  // Frees a block of any thread rank, which may have ended. False if the block is none of theirs.
  static bool free(void* block);
  // Whether this thread is doing so for another rank, and therefore holds a lock.
  static bool is_freeing_for_another();

  const std::shared_ptr<sim::Context> context;
  RankGlobals globals;
};

// Must come before everything else, unless ranks are threads. Joins nothing yet, so the process can
// still fork ranks, and can be configured again for another job.
void configure(JobAddress address, std::shared_ptr<sim::LanguageRuntime> language);
void become_rank(int rank, int node, int devices);
// A context of its own in the configured job, for a ThreadRank.
std::shared_ptr<sim::Context> join_as(int rank, int node);
// Follows CUDA_VISIBLE_DEVICES until the first use of a device, or the next function, fixes them.
int device_count();
const std::vector<int>& fix_visible_devices();

// Joins the job on first use.
sim::Context& job_context();
sim::Context* job_context_if_joined();
// The same context, for what a rank does before it uses a device. This does not count as joining.
sim::Context& early_context();
// The same, for work on a device: from here on a forked child cannot use devices, as with CUDA,
// and this thread counts as one that may still make calls.
sim::Context& active_context();

// The job's context, for a call that uses no device. This thread counts from here on too.
sim::Context& calling_context();

// The threads that the engine counts as able to make calls, by pthread_t. The value is whether a
// thread is the main one or has called note_call(), and so has done more than compute.
std::map<std::uint64_t, bool> counted_threads();
void note_call();

// What has the virtual devices' memory and streams: the job's context, unless the GPU is emulated.
sim::Context& device_owner();
sim::Context* device_owner_if_any();
// The same, as active_context() is to job_context().
sim::Context& device_context();
bool is_in_bad_fork();
bool is_thread_rank();

// The calling thread's current device and streams. A negative index means the current device.
c10::DeviceIndex resolve_device(c10::DeviceIndex index);
void set_current_device(c10::DeviceIndex index) noexcept;
sim::Stream current_stream(c10::DeviceIndex device);
void set_current_stream(sim::Stream stream);

// Keeps a block from being given out again before the stream's work is done. Never throws.
void record_stream(const void* block, sim::Stream stream);

// One of 32 streams in turn, as PyTorch's pools give them. Each priority has a pool.
sim::Stream pooled_stream(c10::DeviceIndex device, int priority = 0);
int priority_of_stream(std::int64_t index);
// A stream that nobody else gets.
sim::Stream private_stream(c10::DeviceIndex device);

inline sim::Stream to_sim(const c10::Stream& stream) {
  return {resolve_device(stream.device_index()), stream.id()};
}
inline c10::Stream to_torch(sim::Stream stream) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(stream.device));
  return c10::Stream(c10::Stream::UNSAFE, device, stream.index);
}

}  // namespace manyrank::pytorch
