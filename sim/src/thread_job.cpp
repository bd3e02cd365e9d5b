#include "manyrank/sim/thread_job.h"

#include <condition_variable>
#include <thread>

#include "manyrank/sim/engine.h"

namespace manyrank::sim {
namespace {

// Thread ranks share one heap, in the engine's own address space.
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

// The engine behind a lock. Whichever thread brings a request also does the work that it frees.
class Hub {
 public:
  Hub(std::unique_ptr<Fabric> fabric, int ranks, const std::shared_ptr<Heap>& heap)
      : engine_(std::move(fabric), ranks), mailboxes_(ranks) {
    const auto space = std::make_shared<LocalSpace>(heap);
    for (int rank = 0; rank < ranks; ++rank) engine_.attach(static_cast<ContextId>(rank), space);
  }

  void post(int rank, Request request) {
    const std::lock_guard lock(mutex_);
    engine_.handle(static_cast<ContextId>(rank), std::move(request));
    for (auto& [context, reply] : engine_.take_replies()) {
      Mailbox& mailbox = mailboxes_[static_cast<std::size_t>(context)];
      const WaitId id = reply.id;
      mailbox.replies.emplace(id, std::move(reply));
      mailbox.arrived.notify_all();
    }
  }

  Reply collect(int rank, WaitId id) {
    std::unique_lock lock(mutex_);
    Mailbox& mailbox = mailboxes_[rank];
    mailbox.arrived.wait(lock, [&] { return mailbox.replies.contains(id); });
    return std::move(mailbox.replies.extract(id).mapped());
  }

  [[nodiscard]] const Report& report() const { return engine_.report(); }

 private:
  struct Mailbox {
    std::condition_variable arrived;
    std::map<WaitId, Reply> replies;
  };

  std::mutex mutex_;
  Engine engine_;
  std::vector<Mailbox> mailboxes_;
};

class HubLink final : public Link {
 public:
  HubLink(Hub& hub, int rank) : hub_(hub), rank_(rank) {}

  void post(Request request) override { hub_.post(rank_, std::move(request)); }
  std::optional<Reply> collect(WaitId id) override { return hub_.collect(rank_, id); }

 private:
  Hub& hub_;
  int rank_;
};

}  // namespace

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

Report run_threads(const Topology& topology, std::unique_ptr<Fabric> fabric, const RankBody& body) {
  const int ranks = topology.devices();
  const auto heap = std::make_shared<Heap>(os::Mapping::up_to({}, kHeapReservation), 0);
  std::vector<std::atomic<std::int64_t>> ledger(ranks);
  Hub hub(std::move(fabric), ranks, heap);

  const auto live = [&](int rank) {
    const int node = rank / topology.devices_per_node;
    const std::size_t devices = topology.devices_per_node;
    const Ledger row = Ledger(ledger).subspan(node * devices, devices);
    Context context({std::make_unique<HubLink>(hub, rank), topology, node, {heap, topology, row}},
                    std::make_shared<Embedding>());
    context.post(Exit{.number = run_rank(context, rank, body) ? 0 : 1});
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    try {
      for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(live, rank);
    } catch (const std::system_error& error) {
      hub.post(static_cast<int>(threads.size()),
               Fail{.error = std::string("its thread could not start: ") + error.what()});
    }
  }
  return hub.report();
}

}  // namespace manyrank::sim
