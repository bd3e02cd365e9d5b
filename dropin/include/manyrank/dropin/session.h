#pragma once

// What libcudart and libnccl share. Their C calls name no rank, so the rank is ambient: the one
// that manyrank::run has given to this thread or fiber, or else the whole process.

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <typeindex>
#include <vector>

#include "manyrank/fakecomm/profile.h"
#include "manyrank/sim/context.h"

namespace manyrank::dropin {

// The process is in no job and may not start one.
class NoDevices : public std::runtime_error {
  using std::runtime_error::runtime_error;
};
// A stream or an event that does not exist, or no longer does.
class BadHandle : public std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// One object of each type that is asked for, so that each library can keep its own state here.
class Parts {
 public:
  template <typename T>
  T& get() {
    const std::lock_guard lock(mutex_);
    // Comparing types compares their names, so the address of the type_info is tried first.
    for (const auto& [type, part] : found_) {
      if (type == &typeid(T)) return *static_cast<T*>(part);
    }
    std::shared_ptr<void>& part = parts_[typeid(T)];
    if (!part) part = std::make_shared<T>();
    found_.emplace_back(&typeid(T), part.get());
    return *static_cast<T*>(part.get());
  }

 private:
  std::mutex mutex_;
  std::map<std::type_index, std::shared_ptr<void>> parts_;
  std::vector<std::pair<const std::type_info*, void*>> found_;
};

// A value for an opaque pointer. None is given twice, so a destroyed handle is always noticed.
void* new_handle();

// Objects by handle. Thread-safe.
template <typename T>
class Handles {
 public:
  void* add(std::shared_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    return objects_.emplace(new_handle(), std::move(object)).first->first;
  }
  std::shared_ptr<T> find(void* handle) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : found->second;
  }
  std::shared_ptr<T> take(void* handle) {
    const std::lock_guard lock(mutex_);
    auto taken = objects_.extract(handle);
    return taken.empty() ? nullptr : std::move(taken.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<T>> objects_;
};

// In findings, a process's ranks go by what they were in the first communicator on their device.
struct JobRanks {
  std::mutex mutex;
  std::map<int, int> by_device;

  // -1 if the device has had no communicator.
  int of(int device) {
    const std::lock_guard lock(mutex);
    return by_device.contains(device) ? by_device[device] : -1;
  }
};

// A context, with the memory and the streams that the C APIs have made in it. Thread-safe.
class Session {
 public:
  enum class Kind : std::uint8_t { device, managed, pinned };
  struct Block {
    std::byte* begin = nullptr;
    std::size_t size = 0;
    int device = 0;
    Kind kind{};

    [[nodiscard]] std::size_t room_from(const void* pointer) const {
      return begin + size - static_cast<const std::byte*>(pointer);
    }
  };

  // A session of a whole process has no rank: it may drive several.
  Session(sim::Membership membership, fakecomm::Profile profile, std::optional<int> rank);

  sim::Context& context() { return context_; }
  [[nodiscard]] const fakecomm::Profile& profile() const { return profile_; }
  [[nodiscard]] std::optional<int> rank() const { return rank_; }
  [[nodiscard]] bool has_device(int device) const {
    return device >= 0 && device < context_.topology().devices_per_node;
  }

  void* allocate(Kind kind, int device, std::size_t size);
  // From the pool of a stream, and in its order.
  void* allocate(sim::Stream stream, std::size_t size);
  // The block that holds this byte.
  std::optional<Block> find(const void* pointer);
  // Whether the byte is on the GPU. The real runtime may have made its block.
  bool is_on_card(const void* pointer);
  void free(const Block& block, std::optional<sim::Stream> pool = {});
  void free_all_on(int device);

  // A blocking stream takes turns with the device's default stream.
  void* create_stream(int device, bool blocking);
  void destroy_stream(void* handle);
  // The stream behind a handle. The default handles mean `device`. On the GPU, handles are the real
  // runtime's.
  sim::Stream find_stream(void* handle, int device);
  // The same, put in order with the default stream, as before any work on it. Throws CaptureError
  // for the default stream while a blocking stream captures a graph.
  sim::Stream enter_stream(void* handle, int device);
  bool has_blocking_capture(int device);
  // Puts all later work on these devices, on any stream, after all earlier work on any of them.
  void order_devices(std::initializer_list<int> devices);

  // Where the current C call was made.
  sim::SiteId site();
  // Ends the job with a finding at that site.
  void fail(sim::FindingKind kind, int rank, std::string error);

  Parts parts;

 private:
  struct StreamInfo {
    sim::Stream stream;
    bool blocking = false;
    bool missed_order = false;  // it was capturing during order_devices()
  };

  // Turns cudaStreamPerThread into the handle of the calling thread's stream.
  void* resolve(void* handle, int device);
  // Needs the lock. Throws BadHandle.
  StreamInfo& info_of(void* handle);

  sim::Context context_;
  fakecomm::Profile profile_;
  std::optional<int> rank_;
  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
  std::map<void*, StreamInfo> streams_;
  std::map<int, sim::Event> last_orders_;  // by device; where a new stream begins
  std::int64_t last_stream_ = 0;
  std::mutex sites_mutex_;
  std::map<const void*, sim::SiteId> sites_;  // by return address
};

// The state of one thread or fiber.
struct Caller {
  Session* rank_session = nullptr;
  int device = 0;
  const void* return_address = nullptr;
  bool in_user_code = true;
  bool saw_abort = false;  // a call has failed because a finding ended the job
  bool counted = false;
  std::map<int, void*> own_streams;  // cudaStreamPerThread, by device
  Parts parts;
  int named_rank = -1;               // of the communicator that the current C call names, if any
  const void* open_group = nullptr;  // the return address of an ncclGroupStart that has no end yet

  static Caller& current();
  // Makes `caller` the current one and returns the last. Fibers do this when they resume.
  static Caller* exchange(Caller* caller);

  // The site of the current C call, unless manyrank itself makes it.
  [[nodiscard]] sim::Site site() const;
  // Joins or starts the process's job at first need. Throws NoDevices.
  Session& session();
  // Whether its job is one on the GPU. Joins none.
  [[nodiscard]] bool is_on_gpu() const;
  // The engine should not take this thread for idle as long as it lives.
  void count_as_active();
};

// The address of the process's job, if it has joined one. Empty under manyrank::run.
std::string job_address();

}  // namespace manyrank::dropin
