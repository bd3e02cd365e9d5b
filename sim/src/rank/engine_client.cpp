#include "rank/engine_client.h"

#include <csignal>

namespace manyrank::sim {

SiteId EngineClient::intern(const Site& site) {
  if (!site.known()) return {};
  const std::lock_guard lock(sites_mutex_);
  const auto [entry, is_new] = sites_.try_emplace(site, static_cast<SiteId>(sites_.size() + 1));
  if (is_new) post(DefineSite{site});
  return entry->second;
}

SiteId EngineClient::current_site(Lock& lock, bool while_freeing) {
  lock.unlock();
  const SiteId site = intern(runtime_->site(while_freeing));
  lock.lock();
  return site;
}

void EngineClient::await(Lock& lock, std::span<const Ticket> tickets, Hold reason, SiteId site,
                         const std::function<void(Reply&)>& absorb,
                         const std::function<bool()>& gives_up, WaitLimit limit) {
  std::unique_ptr<Wait> wait = spare_waits_.take();
  if (!wait) wait = std::make_unique<Wait>();
  wait->is_answered = false;
  auto& request = std::get<Await>(wait->request);
  request.id = wait->id = WaitId{++last_wait_};
  request.tickets.assign(tickets.begin(), tickets.end());
  request.hold = reason;
  request.limit = limit;
  lock.unlock();

  const auto caller = request.tickets.empty() ? LanguageRuntime::Caller() : runtime_->caller();
  if (site == SiteId{}) site = caller.id != SiteId{} ? caller.id : intern(caller.site);
  request.site = site;
  request.bystanders = caller.bystanders;
  link_->post_swapping(wait->request);

  const auto collect = [this, &wait] {
    return wait->is_answered = link_->collect_swapping(wait->id, wait->reply);
  };
  try {
    if (gives_up) {
      bool is_withdrawn = false;
      runtime_->block([&] {
        if (collect()) return true;
        if (is_withdrawn || !gives_up()) return false;
        is_withdrawn = true;
        post(Withdraw{wait->id});
        return collect();
      });
    } else if (reason == Hold::withdrawn) {
      // It is answered at once, and the caller may hold locks that other thread ranks need.
      while (!collect()) {
      }
    } else {
      runtime_->block(collect);
    }
  } catch (const JobAborted&) {
    throw;
  } catch (...) {
    // Even a withdrawn wait is answered, and the completions in that reply must not be lost.
    post(Withdraw{wait->id});
    while (!wait->is_answered) collect();
    lock.lock();
    absorb(wait->reply);
    throw;
  }
  lock.lock();
  if (!wait->is_answered) return;
  absorb(wait->reply);
  if (!wait->reply.abort_reason.empty()) throw JobAborted(wait->reply.abort_reason);
  spare_waits_.give_back(std::move(wait));
}

void EngineClient::die() {
  post(Exit{Exit::Cause::signal, SIGKILL});
  is_dead_ = true;
  runtime_->die();
}

}  // namespace manyrank::sim
