// How a context feeds its AccessLog and its SpanLog, and reports what they find.

#include "manyrank/sim/context.h"
#include "rank/access_log.h"
#include "rank/span_log.h"
#include "rank/stream_check.h"

namespace manyrank::sim {

void Context::free(Stream stream, std::byte* block) {
  {
    const Lock lock(mutex_);
    access_log_->set_home(address_of(block), stream);
  }
  free(block);
}

void Context::record_stream(const void* block, Stream stream) {
  const Lock lock(mutex_);
  access_log_->protect(address_of(block), stream);
}

void Context::check_new_block(Lock& lock, std::byte* block, std::size_t size, int device,
                              std::optional<Stream> home) {
  access_log_->add_block(address_of(block), size, home);
  std::vector<AccessLog::FreedUse> freed_uses;
  if (home) freed_uses = access_log_->take_unordered_frees(*home, {streams_[*home].tail, host_});
  const bool is_first = devices_used_.insert(device).second;
  if (freed_uses.empty() && !is_first) return;

  lock.unlock();
  const SiteId site = intern(embedding_->site(/*while_freeing=*/false));
  if (is_first) post(UseDevice{node_, physical(device), site});
  lock.lock();
  for (const AccessLog::FreedUse& freed : freed_uses)
    raise(lock, {reuse_of(freed, home.value(), site)});
}

std::vector<Flag> Context::note_uses(Stream stream, Step step, std::string_view what, SiteId site,
                                     std::span<const Access> accesses, const Event& tail,
                                     bool is_transfer) {
  std::vector<Flag> races;
  what = access_log_->remember(what);
  for (const Access& access : accesses) {
    const AccessLog::Use use{access, stream, step, site, what, is_transfer};
    const auto rival = access_log_->add_use(use, {tail, host_});
    if (rival && races.empty()) races.push_back(race_between(*rival, use));
  }
  return races;
}

void Context::flag(Flag flag) {
  Lock lock(mutex_);
  raise(lock, {std::move(flag)});
}

// The engine has the rules, so it decides whether the thread goes on.
void Context::raise(Lock& lock, std::vector<Flag> flags) {
  for (Flag& flag : flags) {
    std::vector<SiteId> sites;
    sites.reserve(flag.rows.size());
    for (const Flag::Row& row : flag.rows) sites.push_back(row.site);
    if (!raised_.emplace(flag.kind, sites).second) continue;
    link_->post(std::move(flag));
    hold(lock, {}, Hold::verdict);
  }
}

// The span has a step of its own: other threads may have taken some while the op was held.
void Context::add_span(Stream stream, std::string_view what, SiteId site) {
  constexpr std::size_t kSpansPerMessage = 256;
  if (spans_->size() >= kSpansPerMessage) flush_spans();
  const Step step{++last_step_};
  Event& tail = streams_[stream].tail;
  spans_->add({stream,
               step,
               {},
               site,
               std::string(what),
               embedding_->is_in_backward(),
               memory_.stats(stream.device).bytes.current},
              {tail, host_});
  tail.include(stream, {}, step);
}

void Context::close_span() {
  if (spans_) spans_->close();
}

void Context::flush_spans() {
  if (spans_ && spans_->size() != 0) link_->post(AddSpans{node_, spans_->take()});
}

void Context::flush() {
  // At exit, another thread may have been stopped with the lock.
  if (const Lock lock(mutex_, std::try_to_lock); lock) flush_spans();
}

}  // namespace manyrank::sim
