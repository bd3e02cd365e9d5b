#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

#include "manyrank/sim/access.h"
#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// A queue of work on one device of the context's node. Index 0 is the default stream.
struct Stream {
  int device = 0;
  std::int64_t index = 0;

  auto operator<=>(const Stream&) const = default;
};

// A context numbers its ops and transfers from 1, in program order.
enum class Step : std::uint64_t {};

// A point in a stream, as a CUDA event records it: for each stream, the last step that comes before
// the point, and the last transfer. Tensor ops run at once, so only transfers can be unfinished.
class Event {
 public:
  struct Entry {
    Stream stream;
    Ticket ticket{};
    Step step{};
  };

  void include(Stream stream, Ticket ticket, Step step = {}) {
    const auto found = std::ranges::lower_bound(entries_, stream, {}, &Entry::stream);
    if (found == entries_.end() || found->stream != stream) {
      entries_.insert(found, {stream, ticket, step});
    } else {
      *found = {stream, std::max(found->ticket, ticket), std::max(found->step, step)};
    }
  }
  void include(const Event& other) {
    for (const Entry& entry : other.entries_) include(entry.stream, entry.ticket, entry.step);
  }
  // Whether all transfers before the other point are before this one.
  [[nodiscard]] bool covers(const Event& other) const {
    return std::ranges::all_of(other.entries_, [&](const Entry& entry) {
      return last_of(entry.stream).ticket >= entry.ticket;
    });
  }
  [[nodiscard]] Entry last_of(Stream stream) const {
    const auto found = std::ranges::lower_bound(entries_, stream, {}, &Entry::stream);
    return found != entries_.end() && found->stream == stream ? *found : Entry{stream};
  }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  // Tells the record of a stream that has had no work from an event that was never recorded.
  void mark_recorded() { is_recorded_ = true; }
  [[nodiscard]] bool is_recorded() const { return is_recorded_; }

 private:
  std::vector<Entry> entries_;  // by stream
  bool is_recorded_ = false;
};

}  // namespace manyrank::sim
