#include "manyrank/sim/local_job.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <ranges>
#include <thread>

#include "common/recycling.h"
#include "hosts/watchdog.h"
#include "manyrank/sim/engine.h"

namespace manyrank::sim {
namespace {

// The ranks share one heap, in the engine's own address space.
class LocalSpace final : public AddressSpace {
 public:
  explicit LocalSpace(std::shared_ptr<Heap> heap) : heap_(std::move(heap)) {}

  std::byte* resolve(Address address, std::size_t size) override {
    std::byte* const pointer = pointer_at(address);
    return heap_->contains(pointer, size) ? pointer : nullptr;
  }

 private:
  std::shared_ptr<Heap> heap_;
};

// On the GPU, ranks share the engine's view of it. The program may have allocated there by itself.
class CardSpace final : public AddressSpace {
 public:
  explicit CardSpace(std::shared_ptr<CardShare> share) : share_(std::move(share)) {}

  std::byte* resolve(Address address, std::size_t size) override {
    std::byte* const bytes = pointer_at(address);
    return share_->card.reaches(bytes) && share_->card.reaches(bytes + size - 1) ? bytes : nullptr;
  }
  [[nodiscard]] CardShare* card() const override { return share_.get(); }

 private:
  std::shared_ptr<CardShare> share_;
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

std::string stack_of_thread(ContextId /*id*/, OfferStack offer) {
  constexpr std::size_t kRoom = std::size_t{64} << 10U;
  const os::Fd file = os::shared_memory(kRoom);
  const os::Mapping view(file, kRoom);
  const auto* const text = reinterpret_cast<const char*>(view.data());
  os::write_stack_on_signal(file.get());
  std::string stack;
  if (os::signal_thread(offer.process, offer.thread, os::stack_signal())) {
    stack = await_stack([&] { return std::string(text, strnlen(text, kRoom)); });
  }
  os::write_stack_on_signal(-1);
  return stack;
}

}  // namespace

class LocalJob::Impl {
 public:
  Impl(const Topology& topology, std::unique_ptr<Fabric> fabric, double stall_seconds,
       const Controls& controls)
      : topology_(topology),
        controls_(controls),
        heap_(
            std::make_shared<Heap>(os::Mapping::up_to({}, kHeapReservation), 0, controls.dry_run)),
        card_(controls.on_gpu ? std::make_shared<CardShare>(Card::get()) : nullptr),
        ledger_(topology.devices()),
        engine_(std::move(fabric), topology.devices(), controls),
        passes_objects_(engine_.fabric().takes_objects()),
        watchdog_(stall_seconds, Watchdog::IdleStalls::never, &stack_of_thread),
        mailboxes_(topology.devices()) {
    std::shared_ptr<AddressSpace> space = std::make_shared<LocalSpace>(heap_);
    if (card_) space = std::make_shared<CardSpace>(card_);
    for (int rank = 0; rank < topology.devices(); ++rank) {
      engine_.attach(static_cast<ContextId>(rank), space);
    }
  }

  Membership join(int rank, std::unique_ptr<Doorbell> doorbell) {
    const std::lock_guard lock(mutex_);
    mailboxes_.at(rank).doorbell = std::move(doorbell);
    const int node = rank / topology_.devices_per_node;
    const std::size_t devices = topology_.devices_per_node;
    DeviceMemory memory(heap_, topology_, Ledger(ledger_).subspan(node * devices, devices));
    memory.move_to(card_);
    return {std::make_unique<LocalLink>(*this, rank), topology_, node, std::move(memory),
            controls_};
  }

  void post(int rank, Request& request) {
    const bool polls = !Watchdog::is_progress(request);
    {
      const std::lock_guard lock(mutex_);
      watchdog_.hear(static_cast<ContextId>(rank), request);
      try {
        engine_.handle_swapping(static_cast<ContextId>(rank), request);
        if (polls || engine_.has_suspects()) watchdog_.check(engine_);
      } catch (const std::exception& error) {
        engine_.give_up(error);
      }
      deliver();
    }
    if (polls) mailboxes_[rank].doorbell->give_way();
  }

  bool collect(int rank, WaitId id, Reply& reply) {
    Mailbox& mailbox = mailboxes_[rank];
    std::unique_lock lock(mutex_);
    if (mailbox.take(id, reply)) return true;
    lock.unlock();
    mailbox.doorbell->wait();
    lock.lock();
    if (mailbox.take(id, reply)) return true;
    watchdog_.check(engine_);
    deliver();
    return mailbox.take(id, reply);
  }

  void decide() {
    const std::lock_guard lock(mutex_);
    engine_.decide();
    deliver();
  }

  Report report() {
    const std::lock_guard lock(mutex_);
    const auto has_finished = [&](int rank) {
      return engine_.state_of(static_cast<ContextId>(rank)) == RankState::finished;
    };
    if (std::ranges::all_of(std::views::iota(0, topology_.devices()), has_finished))
      engine_.conclude();
    return engine_.full_report();
  }

 private:
  struct Mailbox {
    std::unique_ptr<Doorbell> doorbell;
    RecyclingList<Reply> replies;

    bool take(WaitId id, Reply& reply) {
      Reply* const found = std::ranges::find(replies, id, &Reply::id);
      if (found == replies.end()) return false;
      std::swap(*found, reply);
      replies.remove(found - replies.begin());
      return true;
    }
  };

  class LocalLink final : public Link {
   public:
    LocalLink(Impl& job, int rank) : job_(job), rank_(rank) {}

    void post(Request request) override { post_swapping(request); }
    std::optional<Reply> collect(WaitId id) override {
      Reply reply;
      if (!collect_swapping(id, reply)) return std::nullopt;
      return reply;
    }
    void post_swapping(Request& request) override { job_.post(rank_, request); }
    bool collect_swapping(WaitId id, Reply& reply) override {
      return job_.collect(rank_, id, reply);
    }
    [[nodiscard]] bool passes_objects() const override { return job_.passes_objects_; }

   private:
    Impl& job_;
    int rank_;
  };

  void deliver() {
    engine_.deliver_replies([this](ContextId context, Reply& reply) {
      Mailbox& mailbox = mailboxes_[static_cast<std::size_t>(context)];
      std::swap(mailbox.replies.add(), reply);
      mailbox.doorbell->ring();
    });
  }

  Topology topology_;
  Controls controls_;
  std::shared_ptr<Heap> heap_;
  std::shared_ptr<CardShare> card_;
  std::vector<std::atomic<std::int64_t>> ledger_;
  std::mutex mutex_;
  Engine engine_;
  bool passes_objects_;
  Watchdog watchdog_;
  std::vector<Mailbox> mailboxes_;
};

LocalJob::LocalJob(const Topology& topology, std::unique_ptr<Fabric> fabric, double stall_seconds,
                   const Controls& controls)
    : impl_(std::make_unique<Impl>(topology, std::move(fabric), stall_seconds, controls)) {}

LocalJob::~LocalJob() = default;

Membership LocalJob::join(int rank, std::unique_ptr<Doorbell> doorbell) {
  return impl_->join(rank, doorbell ? std::move(doorbell) : std::make_unique<ThreadDoorbell>());
}

void LocalJob::fail(int rank, std::string error) {
  Request failure = Fail{.error = std::move(error)};
  impl_->post(rank, failure);
  impl_->decide();
}

Report LocalJob::report() const { return impl_->report(); }

bool run_rank(Context& context, int rank, const RankBody& body) {
  try {
    context.take_turn();
    body(context, rank);
    context.flush();
    return true;
  } catch (const OutOfMemory& error) {
    context.flush();
    context.post(Fail{.kind = FindingKind::out_of_memory, .error = error.what()});
  } catch (const InternalError& error) {
    context.post(Fail{.kind = FindingKind::internal_error, .error = error.what()});
  } catch (const std::exception& error) {
    context.post(Fail{.error = error.what()});
  } catch (...) {
    context.post(Fail{.error = "an exception that is no std::exception"});
  }
  context.flush();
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
