#pragma once

// Findings for C calls that fail. Many programs ignore return codes, and would otherwise end clean.
// None of these holds the thread, so a fiber may call them while it handles an exception.

#include <string_view>

#include "manyrank/dropin/session.h"

namespace manyrank::dropin {

// The current C call has been rejected. An `invalid-call`, once for each line and rank.
void report_rejected_call(std::string_view function, std::string_view why) noexcept;

// The current C call has met an exception that nothing expects. An `internal-error`.
void report_unexpected_exception(std::string_view function, std::string_view what) noexcept;

// The current C call ends a communicator that a graph still uses. An `invalid-call`, and only a
// warning, since another thread may yet destroy the graph.
void report_live_graph() noexcept;

// The thread or rank is ending. An `invalid-call` if it is still inside ncclGroupStart.
void report_open_group(Caller& caller) noexcept;

}  // namespace manyrank::dropin
