#pragma once

#include "distributed/calls.h"

namespace manyrank::pytorch::dry {

// Comes before calls are queued on the stream. A call whose blocks are all small moves real bytes.
// Any other is only matched. `tensors` have the calls' buffers.
void prepare_calls(std::vector<fakecomm::Call>& calls,
                   std::initializer_list<at::TensorList> tensors, sim::Stream stream);

}  // namespace manyrank::pytorch::dry
