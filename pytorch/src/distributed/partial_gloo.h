#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "manyrank/fakecomm/host_calls.h"

namespace manyrank::pytorch {

// Takes Gloo's place in a group of which a dry run has not all ranks, since Gloo would wait for
// them. Its collectives go through the engine, and hold the thread. `gloo` only lends its options.
c10::intrusive_ptr<c10d::Backend> partial_gloo(c10::intrusive_ptr<c10d::Backend> gloo,
                                               const fakecomm::GlooGroup& group);

}  // namespace manyrank::pytorch
