#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "common/recycling.h"
#include "manyrank/sim/link.h"

namespace manyrank::sim {

// A context's one lock, which guards all of its parts. A function that takes it by reference may
// release it for a while, and may throw with it released.
using Lock = std::unique_lock<std::mutex>;

// A context's end of the conversation with the engine.
class EngineClient {
 public:
  EngineClient(std::unique_ptr<Link> link, std::shared_ptr<LanguageRuntime> runtime)
      : link_(std::move(link)), runtime_(std::move(runtime)) {}

  // These need no lock.
  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] LanguageRuntime& runtime() const { return *runtime_; }
  void post(Request request) const { link_->post(std::move(request)); }
  SiteId intern(const Site& site);

  // The user's line. The lock is released meanwhile, since the language may have one of its own.
  SiteId current_site(Lock& lock, bool while_freeing = false);

  // Holds the thread until the engine replies, and gives the reply to `absorb` under the lock.
  // Throws JobAborted once a finding has ended the world. The wait is withdrawn once `gives_up`
  // returns true.
  void await(Lock& lock, std::span<const Ticket> tickets, Hold reason, SiteId site,
             const std::function<void(Reply&)>& absorb, const std::function<bool()>& gives_up = {},
             WaitLimit limit = {});

  // Ends the rank, as a fault on demand. If it lives on, as a thread does, its waits all throw.
  void die();
  void require_alive() const {
    if (is_dead_) throw JobAborted("this rank has been killed on demand");
  }

 private:
  struct Wait {
    Request request = Await();
    WaitId id{};
    Reply reply;
    bool is_answered = false;
  };

  std::unique_ptr<Link> link_;
  std::shared_ptr<LanguageRuntime> runtime_;
  std::mutex sites_mutex_;
  std::map<Site, SiteId> sites_;
  Spares<std::unique_ptr<Wait>> spare_waits_;
  std::uint64_t last_wait_ = 0;
  bool is_dead_ = false;
};

}  // namespace manyrank::sim
