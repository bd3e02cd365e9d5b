#pragma once

#include <span>
#include <vector>

#include "manyrank/fakecomm/plan.h"

namespace manyrank::fakecomm {

// Plans a group's calls as the job of `profile.like` did. A call for which the log does not settle
// that gets an obstacle and no segments.
std::vector<PlannedCall> follow_log(const Profile& profile, std::span<const Call> calls,
                                    std::span<const int> job_ranks);

}  // namespace manyrank::fakecomm
