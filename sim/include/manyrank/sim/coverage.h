#pragma once

#include "manyrank/sim/controls.h"
#include "manyrank/sim/report.h"

namespace manyrank::sim {

// Keeps a command from ending clean when little or nothing of it was seen. Adds `nothing-checked`
// if it had several devices and checked no call, or if ranks were still running at its end. A
// report that has an error, was interrupted, or is of real NCCL stays as it is.
void check_coverage(Report& report, int devices, const Controls& controls);

}  // namespace manyrank::sim
