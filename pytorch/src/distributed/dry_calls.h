#pragma once

#include "distributed/calls.h"

namespace manyrank::pytorch::dry {

// Comes before calls are queued on the stream. A call whose blocks are all small moves real bytes.
// Any other is only matched. `tensors` have the calls' buffers. With `has_absent_ranks`, what the
// calls return is not real.
void prepare_calls(std::vector<fakecomm::Call>& calls, const Tensors& tensors, sim::Stream stream,
                   bool has_absent_ranks);

}  // namespace manyrank::pytorch::dry
