#include "manyrank/sim/card.h"
#include "manyrank/sim/code_site.h"
#include "manyrank/sim/engine.h"

namespace manyrank::sim {

Surroundings Surroundings::of_this_process() { return {&source_line_of, Card::is_played()}; }

}  // namespace manyrank::sim
