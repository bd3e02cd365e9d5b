#include "manyrank/sim/code_site.h"
#include "manyrank/sim/engine.h"
#include "manyrank/sim/settings.h"

namespace manyrank::sim {

Surroundings Surroundings::of_this_process() { return {&source_line_of, is_gpu_emulated()}; }

}  // namespace manyrank::sim
