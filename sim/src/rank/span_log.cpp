#include "rank/span_log.h"

#include <utility>

#include "manyrank/sim/os.h"

namespace manyrank::sim {
namespace {

constexpr std::size_t kSpansPerMessage = 256;

bool continues(const Span& last, const Span& next) {
  return next.ticket == Ticket{} && last.stream == next.stream && last.site == next.site &&
         last.backward == next.backward;
}

}  // namespace

// The span has a step of its own: other threads may have taken some while the op was held.
void SpanLog::add_op(Stream stream, std::string_view what, SiteId site) {
  if (!is_on_) return;
  if (spans_.size() >= kSpansPerMessage) flush();
  const Step step = streams_.next_step();
  add({stream, step, {}, site, std::string(what), client_.runtime().is_in_backward()});
  streams_.tail(stream).include(stream, {}, step);
}

void SpanLog::add_transfer(Stream stream, Step step, Ticket ticket, std::string_view what,
                           SiteId site) {
  if (!is_on_) return;
  add({stream, step, ticket, site, std::string(what)});
  flush();
}

void SpanLog::add(Span span) {
  account();
  span.memory = memory_.stats(span.stream.device).bytes.current;
  if (is_open_ && continues(spans_.back(), span)) {
    Span& last = spans_.back();
    if (span.name != last.name && !last.name.ends_with("...")) last.name += ", ...";
    last.step = span.step;
    last.memory = std::max(last.memory, span.memory);
    return;
  }
  Event before = streams_.tail(span.stream);
  before.include(streams_.host());
  span.after = before.entries();
  is_open_ = span.ticket == Ticket{};
  if (is_open_) span.seconds = std::exchange(spare_seconds_, 0);
  spans_.push_back(std::move(span));
}

void SpanLog::close() {
  if (!is_on_) return;
  account();
  is_open_ = false;
}

void SpanLog::skip() {
  if (is_on_) mark_ = os::thread_cpu_seconds();
}

void SpanLog::flush() {
  if (spans_.empty()) return;
  close();
  client_.post(AddSpans{node_, std::exchange(spans_, {})});
}

// Time between spans goes to the next one.
void SpanLog::account() {
  const double before = std::exchange(mark_, os::thread_cpu_seconds());
  const std::thread::id own = std::this_thread::get_id();
  if (std::exchange(thread_, own) != own) return;
  (is_open_ ? spans_.back().seconds : spare_seconds_) += mark_ - before;
}

}  // namespace manyrank::sim
