#pragma once

// Which bytes go where in each kind of call. The calls have been matched and checked.

#include <span>

#include "data_mover.h"
#include "manyrank/fakecomm/profile.h"

namespace manyrank::fakecomm {

// The parties are in rank order. The reductions are left to DataMover::reduce.
void copy_collective(DataMover& mover, std::span<const Party> parties);
void copy_pair(DataMover& mover, const Party& sender, const Party& receiver);
// In a dry run, fills the outputs of a call whose partners have no values, if it has some itself.
void give_stand_ins(const Party& party);

}  // namespace manyrank::fakecomm
