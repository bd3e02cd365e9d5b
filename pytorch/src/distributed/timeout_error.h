#pragma once

#include <chrono>
#include <exception>

#include "distributed/methods.h"

namespace manyrank::pytorch {

// The errors of PyTorch's backends, in their words, which programs search for.

// For a wait that has given up after `waited`. `timeout` is the call's own.
std::exception_ptr timeout_error(const CallLabel& call, std::chrono::milliseconds timeout,
                                 std::chrono::milliseconds waited);
// For a call on a communicator that has been aborted.
[[noreturn]] void refuse_aborted(NcclKind kind, int rank, bool has_timed_out);

// Tells the user if a real watchdog, which is not simulated, may end the process after a timeout.
void note_watchdog();

}  // namespace manyrank::pytorch
