#pragma once

// The ranks' stacks, for a stall. A rank that has offered its stack writes it to a file when it
// gets a signal: Python's as text, and compiled code's as addresses.

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace manyrank::sim {

// Calls `read` until it returns the same text twice, or for a moment.
std::string await_stack(const std::function<std::string()>& read);
// Ranks with the same stack share it.
std::string describe_stacks(const std::map<int, std::string>& by_rank);

}  // namespace manyrank::sim
