#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace manyrank::sim::os {

struct Process {
  int parent = 0;
  std::string name;
  std::string command;     // with a null character after each word
  double cpu_seconds = 0;  // its own, and that of the children that it has waited for
};

// The living descendants of this process, by their ids.
std::map<int, Process> descendants();
// Its id, that of its parent, and so on.
std::vector<int> lineage_of(int process);

// What the scheduler has counted for the main thread of a process, in seconds.
struct ThreadTimes {
  double running = 0;
  double waiting_for_a_core = 0;
};
std::optional<ThreadTimes> times_of(int process);

void kill_process(int process);

}  // namespace manyrank::sim::os
