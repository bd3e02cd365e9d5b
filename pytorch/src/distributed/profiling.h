#pragma once

// What PyTorch's NCCL backends tell its profiler.

#include <optional>

#include "distributed/methods.h"

namespace manyrank::pytorch {

// The event such as "nccl:all_reduce", which c10d::Work begins.
struct WorkEvent {
  std::string title;  // empty if no profiler runs
  std::optional<std::vector<at::Tensor>> inputs;
};

// These two record the event "record_param_comms", if a profiler runs.
WorkEvent profile_call(const MethodCall& call, const CallLabel& label);
void profile_wait(const CallLabel& label);

}  // namespace manyrank::pytorch
