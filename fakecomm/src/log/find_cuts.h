#pragma once

#include <span>
#include <vector>

#include "orders/schedule.h"

namespace manyrank::fakecomm {

// Which of a communicator's logged choices belong to a group of calls. A set of choices fits if our
// own cut, with their algorithms and protocols, takes exactly their channels.
struct FoundCuts {
  enum class Outcome : std::uint8_t { one, no_choice, none_fits, several_fit };

  Outcome outcome{};
  std::vector<Cut> cuts;
  bool may_be_of_another = false;  // see LoggedChoice
};

// `tunings` has each that the communicator may have had. They differ only in their threads.
FoundCuts find_cuts(const LoggedCommunicator& logged, std::span<const Call> calls,
                    std::span<const Tuning> tunings, bool has_tuner);

}  // namespace manyrank::fakecomm
