#pragma once

// How NCCL spreads the collectives of one group over a communicator's channels. A lone call is a
// group of one.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "manyrank/fakecomm/nccl_log.h"

namespace manyrank::fakecomm {

inline std::uint64_t bytes_of(const Call& call) { return call.count * size_of(call.type); }

// What NCCL fixes when it makes a communicator.
struct Tuning {
  Tuning(const Profile& profile, int ranks);

  int ranks;
  int version;
  int architecture;
  int channels;
  std::array<std::uint64_t, 3> buffer_bytes;
  // See LoggedCommunicator. A method without threads takes all channels.
  std::map<Method, std::uint64_t> threads;
  std::map<Method, std::uint64_t> thread_thresholds;
};

// Calls of one kind and of about one size, for which NCCL makes one choice.
struct Run {
  std::vector<std::size_t> calls;  // indexes into the group
  Method method;
  int channels = 0;  // if not 0, in place of the number that the calls' size is worth
};

// In the order in which they are given channels, and with their methods yet to be chosen. Calls
// that take no part in that are left out.
std::vector<Run> sort_into_runs(std::span<const Call> group, const Tuning& tuning);

// A call is cut into parts, one for each channel from the first on.
struct Cut {
  Method method;
  int first_channel = 0;
  std::vector<std::uint64_t> counts;  // empty if the call is in no run, or its order is not known

  [[nodiscard]] int last_channel() const {
    return first_channel + static_cast<int>(counts.size()) - 1;
  }
  bool operator==(const Cut&) const = default;
};

// One for each call of the group.
std::vector<Cut> cut_into_channels(std::span<const Call> group, std::span<const Run> runs,
                                   const Tuning& tuning);

}  // namespace manyrank::fakecomm
