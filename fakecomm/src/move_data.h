#pragma once

#include <span>

#include "manyrank/fakecomm/profile.h"
#include "party.h"

namespace manyrank::fakecomm {

// Carries out calls that have been matched and checked; on the GPU, it queues them. The parties
// are in rank order, and `sequence` counts the communicator's collectives. Returns the ranks whose
// result has overflowed.
std::vector<int> move_collective(std::span<const Party> parties, const Profile& profile,
                                 std::uint64_t sequence);
void move_pair(Party sender, Party receiver);

}  // namespace manyrank::fakecomm
