#include "manyrank/dropin/session.h"

#include <array>
#include <atomic>
#include <csignal>
#include <ranges>

#include "manyrank/sim/graph.h"
#include "manyrank/sim/os.h"

namespace manyrank::dropin {
namespace {

// cudaStreamLegacy and cudaStreamPerThread. A null handle is the legacy stream too.
constexpr std::uintptr_t kLegacyStream = 1;
constexpr std::uintptr_t kPerThreadStream = 2;

bool is_legacy(void* handle) { return reinterpret_cast<std::uintptr_t>(handle) <= kLegacyStream; }

// Within a process's session, a thread that has made no NCCL call counts only while it is held.
class NativeRuntime final : public sim::LanguageRuntime {
 public:
  Caller caller() override {
    dropin::Caller& self = dropin::Caller::current();
    const bool is_process = self.rank_session == nullptr;
    if (is_process && !self.counted) {
      self.session().context().post(sim::CountThread{+1});
      borrowed = true;
    }
    return {.bystanders = is_process && sim::os::has_had_threads(), .id = self.session().site()};
  }

  void block(const std::function<bool()>& attempt) override {
    const bool was_borrowed = std::exchange(borrowed, false);
    LanguageRuntime::block(attempt);
    if (was_borrowed) dropin::Caller::current().session().context().post(sim::CountThread{-1});
  }

  sim::Site site(bool /*while_freeing*/) override { return dropin::Caller::current().site(); }
  void die() override {
    if (dropin::Caller::current().rank_session == nullptr) (void)std::raise(SIGKILL);
  }

 private:
  static inline thread_local bool borrowed = false;
};

}  // namespace

void* new_handle() {
  static std::atomic<std::uintptr_t> last = 0x1000;
  return reinterpret_cast<void*>(last += 16);  // NOLINT(performance-no-int-to-ptr)
}

Session::Session(sim::Membership membership, fakecomm::Profile profile, std::optional<int> rank)
    : context_(std::move(membership), std::make_shared<NativeRuntime>()),
      profile_(std::move(profile)),
      rank_(rank) {}

void* Session::allocate(Kind kind, int device, std::size_t size) {
  if (size == 0) return nullptr;
  // Pinned memory counts for no device, but lies in the heap so that NCCL can reach it.
  std::byte* const begin = kind == Kind::pinned
                               ? context_.with_memory([&](sim::DeviceMemory& memory) {
                                   return memory.reserve(device, size);
                                 })
                               : context_.allocate(device, size);
  const std::lock_guard lock(mutex_);
  blocks_[begin] = {begin, size, device, kind};
  return begin;
}

void* Session::allocate(sim::Stream stream, std::size_t size) {
  if (size == 0) return nullptr;
  std::byte* const begin = context_.allocate(stream, size);
  // Another stream may use the block only after this point.
  context_.access(stream, "cudaMallocAsync",
                  std::array{sim::Access{sim::address_of(begin), size, true}});
  const std::lock_guard lock(mutex_);
  blocks_[begin] = {begin, size, stream.device, Kind::device};
  return begin;
}

std::optional<Session::Block> Session::find(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(pointer);
  if (after == blocks_.begin()) return std::nullopt;
  const Block& block = std::prev(after)->second;
  if (sim::address_of(pointer) >= sim::address_of(block.begin) + block.size) return std::nullopt;
  return block;
}

bool Session::is_on_card(const void* pointer) {
  return context_.card() != nullptr && context_.card()->card.reaches(pointer);
}

void Session::free(const Block& block, std::optional<sim::Stream> pool) {
  const std::lock_guard lock(mutex_);
  if (blocks_.erase(block.begin) == 0) return;
  pool ? context_.free(*pool, block.begin) : context_.free(block.begin);
}

void Session::free_all_on(int device) {
  const std::lock_guard lock(mutex_);
  std::erase_if(blocks_, [&](const auto& entry) {
    if (entry.second.device == device) context_.free(entry.second.begin);
    return entry.second.device == device;
  });
}

void* Session::create_stream(int device, bool blocking) {
  if (context_.card() != nullptr) return context_.card()->add_queue();
  const std::lock_guard lock(mutex_);
  const sim::Stream stream{device, ++last_stream_};
  if (last_orders_.contains(device)) context_.wait(stream, last_orders_[device]);
  return streams_.emplace(new_handle(), StreamInfo{stream, blocking}).first->first;
}

void Session::destroy_stream(void* handle) {
  const std::lock_guard lock(mutex_);
  const StreamInfo gone = info_of(handle);
  streams_.erase(handle);
  if (!gone.blocking) return;
  if (context_.capture_info(gone.stream)) {
    // The default stream cannot wait for it yet, so it stays under a handle that nobody has.
    streams_.emplace(new_handle(), gone);
  } else {
    context_.wait({gone.stream.device, 0}, context_.record(gone.stream));
  }
}

void* Session::resolve(void* handle, int device) {
  if (reinterpret_cast<std::uintptr_t>(handle) != kPerThreadStream) return handle;
  void*& own = Caller::current().own_streams[device];
  if (own == nullptr) own = create_stream(device, /*blocking=*/true);
  return own;
}

Session::StreamInfo& Session::info_of(void* handle) {
  const auto found = streams_.find(handle);
  if (found == streams_.end()) throw BadHandle("this is no stream, or it has been destroyed");
  return found->second;
}

sim::Stream Session::find_stream(void* handle, int device) {
  if (context_.card() != nullptr) return context_.stream_of(handle, device);
  handle = resolve(handle, device);
  const std::lock_guard lock(mutex_);
  return is_legacy(handle) ? sim::Stream{device, 0} : info_of(handle).stream;
}

sim::Stream Session::enter_stream(void* handle, int device) {
  if (context_.card() != nullptr) return context_.stream_of(handle, device);
  handle = resolve(handle, device);
  const std::lock_guard lock(mutex_);
  if (is_legacy(handle)) {
    for (const auto& [other, info] : streams_) {
      if (info.blocking && info.stream.device == device) {
        context_.wait({device, 0}, context_.record(info.stream));
      }
    }
    return {device, 0};
  }
  auto& [stream, blocking, missed_order] = info_of(handle);
  if ((!blocking && !missed_order) || context_.capture_info(stream)) return stream;
  if (blocking) context_.wait(stream, context_.record({stream.device, 0}));
  if (std::exchange(missed_order, false)) context_.wait(stream, last_orders_[stream.device]);
  return stream;
}

bool Session::has_blocking_capture(int device) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(streams_ | std::views::values, [&](const StreamInfo& info) {
    return info.blocking && info.stream.device == device && context_.capture_info(info.stream);
  });
}

void Session::order_devices(std::initializer_list<int> devices) {
  const std::lock_guard lock(mutex_);
  sim::Event all;
  for (const int device : devices) all.include(context_.record_device(device));
  for (const int device : devices) {
    last_orders_[device] = all;
    context_.wait({device, 0}, all);
    for (auto& [handle, info] : streams_) {
      if (info.stream.device != device) continue;
      info.missed_order = static_cast<bool>(context_.capture_info(info.stream));
      if (!info.missed_order) context_.wait(info.stream, all);
    }
  }
}

// By address first, so that a call builds no text.
sim::SiteId Session::site() {
  const Caller& caller = Caller::current();
  if (!caller.in_user_code) return {};
  const std::lock_guard lock(sites_mutex_);
  const auto [entry, is_new] = sites_.try_emplace(caller.return_address);
  if (is_new) entry->second = context_.intern(caller.site());
  return entry->second;
}

void Session::fail(sim::FindingKind kind, int rank, std::string error) {
  Caller& caller = Caller::current();
  caller.saw_abort = true;
  context_.post(sim::Fail{.kind = kind,
                          .error = std::move(error),
                          .site = caller.site(),
                          .rank = rank_.value_or(rank)});
}

}  // namespace manyrank::dropin
