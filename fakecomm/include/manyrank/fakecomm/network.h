#pragma once

#include <memory>

#include "manyrank/sim/fabric.h"

namespace manyrank::fakecomm {

// The engine's side of the communicators: give it to the job's host.
std::unique_ptr<sim::Fabric> make_network();

}  // namespace manyrank::fakecomm
