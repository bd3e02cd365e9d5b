#pragma once

#include "manyrank/fakecomm/profile.h"

namespace manyrank::fakecomm {

// With NCCL_DEBUG=INFO, adds a new communicator's rings to NCCL_DEBUG_FILE, in NCCL's own words.
void log_rings(const Profile& profile, int ranks);

}  // namespace manyrank::fakecomm
