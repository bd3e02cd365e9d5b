#pragma once

// The report, the trace and the page, before a run writes them.

#include <string>
#include <vector>

namespace manyrank::sim {

// An empty path is a file that nobody has asked for.
struct OutputFiles {
  std::string report;
  std::string trace;
  std::string html;
};

// Throws std::invalid_argument, and changes nothing, if writing one would replace a file of the
// user's: one that a word of `command` names, or one that holds something else. Otherwise replaces
// what an earlier run has left in them, so that it cannot pass for the result of this one.
void claim(const OutputFiles& files, const std::vector<std::string>& command = {});

}  // namespace manyrank::sim
