#pragma once

#include "orders/schedule.h"

namespace manyrank::fakecomm {

// All of a call's plan but the rings or trees that belong to its communicator.
PlannedCall plan_for_cut(const Call& call, const Cut& cut, const Tuning& tuning);

}  // namespace manyrank::fakecomm
