#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// A queue of work on one device of the context's node. Index 0 is the default stream.
struct Stream {
  int device = 0;
  std::int64_t index = 0;

  auto operator<=>(const Stream&) const = default;
};

// A point in a stream, as a CUDA event records it. Tensor ops run at once, so only transfers can
// be unfinished, and those of one stream finish in order: a point is the last transfer of each
// stream that comes before it.
class Event {
 public:
  struct Entry {
    Stream stream;
    Ticket ticket{};
  };

  void include(Stream stream, Ticket ticket) {
    const auto found = std::ranges::find(entries_, stream, &Entry::stream);
    if (found == entries_.end()) {
      entries_.push_back({stream, ticket});
    } else {
      found->ticket = std::max(found->ticket, ticket);
    }
  }
  void include(const Event& other) {
    for (const Entry& entry : other.entries_) include(entry.stream, entry.ticket);
  }
  [[nodiscard]] bool covers(const Event& other) const {
    return std::ranges::all_of(other.entries_, [&](const Entry& entry) {
      const auto found = std::ranges::find(entries_, entry.stream, &Entry::stream);
      return found != entries_.end() && found->ticket >= entry.ticket;
    });
  }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

// Bytes of device memory that an op or a transfer reads or writes.
struct Access {
  Address begin{};
  std::uint64_t size = 0;
  bool writes = false;

  [[nodiscard]] bool conflicts_with(const Access& other) const {
    return (writes || other.writes) && size != 0 && other.size != 0 &&
           begin < other.begin + other.size && other.begin < begin + size;
  }
};

}  // namespace manyrank::sim
