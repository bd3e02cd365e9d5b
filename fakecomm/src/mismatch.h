#pragma once

// Whether matched calls agree, and the words for it when they do not.

#include <optional>
#include <string>

#include "clique.h"
#include "manyrank/sim/engine.h"

namespace manyrank::fakecomm {

// "all_reduce(4 x float32, sum)"
std::string describe(const Clique& clique, const Call& call);

// Compares the oldest posted collective of each member that has one.
std::optional<sim::Finding> check_collective(const sim::Engine& engine, const Clique& clique);

// Reports what differs. False if that is an error.
bool may_pair(sim::Engine& engine, const Clique& clique, int sender, const Call& send, int receiver,
              const Call& receive);

// One rank's buffers must be its device memory, and overlap only as NCCL's in-place forms do.
std::optional<sim::Remark> check_buffers(const sim::Engine& engine, const Clique& clique, int rank,
                                         const Call& call);

sim::Finding use_after_destroy(const sim::Engine& engine, sim::ContextId context, sim::SiteId site);

}  // namespace manyrank::fakecomm
