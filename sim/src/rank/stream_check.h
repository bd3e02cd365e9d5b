#pragma once

// Says what is wrong with uses of memory that nothing orders.

#include <vector>

#include "manyrank/sim/context.h"
#include "rank/shadow.h"

namespace manyrank::sim {

Flag race_between(const Shadow::Use& earlier, const Shadow::Use& later);
Flag reuse_of(const Shadow::Grave& grave, Stream home, SiteId allocated_at);
// The calls of a group run at the same time, so they must not share bytes that one of them writes.
std::vector<Flag> races_within(const Transfer& transfer);

}  // namespace manyrank::sim
