#pragma once

#include <memory>
#include <span>

#include "manyrank/fakecomm/profile.h"
#include "manyrank/sim/fabric.h"

namespace manyrank::fakecomm {

// The engine's side of the communicators: give it to the job's host.
std::unique_ptr<sim::Fabric> make_network();

// Moves the data of one collective as the network would, in this process's own memory. There is a
// call for each rank, each on a node of its own, and they must match.
void carry_out(std::span<const Call> calls, const Profile& profile);

}  // namespace manyrank::fakecomm
