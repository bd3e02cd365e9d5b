#include "manyrank/sim/local_job.h"

#include <condition_variable>
#include <thread>

#include "manyrank/sim/engine.h"
#include "watchdog.h"

namespace manyrank::sim {
namespace {

// The ranks share one heap, in the engine's own address space.
class LocalSpace final : public AddressSpace {
 public:
  explicit LocalSpace(std::shared_ptr<Heap> heap) : heap_(std::move(heap)) {}

  std::byte* resolve(Address address, std::size_t size) override {
    std::byte* const pointer =
        heap_->base() + (static_cast<std::uint64_t>(address) -
                         static_cast<std::uint64_t>(address_of(heap_->base())));
    return heap_->contains(pointer, size) ? pointer : nullptr;
  }

 private:
  std::shared_ptr<Heap> heap_;
};

class ThreadDoorbell final : public Doorbell {
 public:
  void ring() override {
    const std::lock_guard lock(mutex_);
    rung_ = true;
    changed_.notify_all();
  }
  void wait() override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::milliseconds(100), [&] { return rung_; });
    rung_ = false;
  }
  void give_way() override { std::this_thread::yield(); }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

}  // namespace

class LocalJob::Impl {
 public:
  Impl(const Topology& topology, std::unique_ptr<Fabric> fabric, double stall_seconds)
      : topology_(topology),
        heap_(std::make_shared<Heap>(os::Mapping::up_to({}, kHeapReservation), 0)),
        ledger_(topology.devices()),
        engine_(std::move(fabric), topology.devices()),
        watchdog_(stall_seconds),
        mailboxes_(topology.devices()) {
    const auto space = std::make_shared<LocalSpace>(heap_);
    for (int rank = 0; rank < topology.devices(); ++rank) {
      engine_.attach(static_cast<ContextId>(rank), space);
    }
  }

  Membership join(int rank, std::unique_ptr<Doorbell> doorbell) {
    const std::lock_guard lock(mutex_);
    mailboxes_.at(rank).doorbell = std::move(doorbell);
    const int node = rank / topology_.devices_per_node;
    const std::size_t devices = topology_.devices_per_node;
    return {std::make_unique<LocalLink>(*this, rank), topology_, node,
            DeviceMemory(heap_, topology_, Ledger(ledger_).subspan(node * devices, devices))};
  }

  void post(int rank, Request request) {
    const bool polls = !Watchdog::is_progress(request);
    {
      const std::lock_guard lock(mutex_);
      watchdog_.hear(request);
      engine_.handle(static_cast<ContextId>(rank), std::move(request));
      if (polls) watchdog_.check(engine_);
      deliver();
    }
    if (polls) mailboxes_[rank].doorbell->give_way();
  }

  std::optional<Reply> collect(int rank, WaitId id) {
    Mailbox& mailbox = mailboxes_[rank];
    std::unique_lock lock(mutex_);
    if (!mailbox.replies.contains(id)) {
      lock.unlock();
      mailbox.doorbell->wait();
      lock.lock();
      if (!mailbox.replies.contains(id)) watchdog_.check(engine_);
      deliver();
    }
    auto reply = mailbox.replies.extract(id);
    if (reply.empty()) return std::nullopt;
    return std::move(reply.mapped());
  }

  Report report() {
    const std::lock_guard lock(mutex_);
    return engine_.report();
  }

 private:
  struct Mailbox {
    std::unique_ptr<Doorbell> doorbell;
    std::map<WaitId, Reply> replies;
  };

  class LocalLink final : public Link {
   public:
    LocalLink(Impl& job, int rank) : job_(job), rank_(rank) {}
    void post(Request request) override { job_.post(rank_, std::move(request)); }
    std::optional<Reply> collect(WaitId id) override { return job_.collect(rank_, id); }

   private:
    Impl& job_;
    int rank_;
  };

  void deliver() {
    for (auto& [context, reply] : engine_.take_replies()) {
      Mailbox& mailbox = mailboxes_[static_cast<std::size_t>(context)];
      const WaitId id = reply.id;
      mailbox.replies.emplace(id, std::move(reply));
      mailbox.doorbell->ring();
    }
  }

  Topology topology_;
  std::shared_ptr<Heap> heap_;
  std::vector<std::atomic<std::int64_t>> ledger_;
  std::mutex mutex_;
  Engine engine_;
  Watchdog watchdog_;
  std::vector<Mailbox> mailboxes_;
};

LocalJob::LocalJob(const Topology& topology, std::unique_ptr<Fabric> fabric, double stall_seconds)
    : impl_(std::make_unique<Impl>(topology, std::move(fabric), stall_seconds)) {}

LocalJob::~LocalJob() = default;

Membership LocalJob::join(int rank, std::unique_ptr<Doorbell> doorbell) {
  return impl_->join(rank, doorbell ? std::move(doorbell) : std::make_unique<ThreadDoorbell>());
}

void LocalJob::fail(int rank, std::string error) {
  impl_->post(rank, Fail{.error = std::move(error)});
}

Report LocalJob::report() const { return impl_->report(); }

bool run_rank(Context& context, int rank, const RankBody& body) {
  try {
    body(context, rank);
    return true;
  } catch (const OutOfMemory& error) {
    context.post(Fail{.kind = FindingKind::out_of_memory, .error = error.what()});
  } catch (const std::exception& error) {
    context.post(Fail{.error = error.what()});
  } catch (...) {
    context.post(Fail{.error = "an exception that is no std::exception"});
  }
  return false;
}

void run_threads(LocalJob& job, int ranks, const std::function<void(int rank)>& live) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  try {
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(live, rank);
  } catch (const std::system_error& error) {
    job.fail(static_cast<int>(threads.size()),
             std::string("its thread could not start, so try fibers: ") + error.what());
  }
}

}  // namespace manyrank::sim
