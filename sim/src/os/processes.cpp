#include "os/processes.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <vector>

namespace manyrank::sim::os {
namespace {

// Empty if the process has gone meanwhile.
std::string contents_of(int process, const char* file) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + std::to_string(process) + "/" + file).rdbuf();
  return text.str();
}

// See proc_pid_stat(5).
std::optional<Process> read_status(int id) {
  constexpr std::size_t kFirstTime = 11;
  constexpr std::size_t kTimes = 4;
  const std::string line = contents_of(id, "stat");
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(')');
  if (close == std::string::npos) return std::nullopt;
  std::istringstream rest(line.substr(close + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(rest), {}};
  if (fields.size() < kFirstTime + kTimes || fields[0] == "Z") return std::nullopt;
  Process process{std::stoi(fields[1]), line.substr(open + 1, close - open - 1)};
  for (std::size_t index = kFirstTime; index < kFirstTime + kTimes; ++index) {
    process.cpu_seconds += std::stod(fields[index]) / static_cast<double>(sysconf(_SC_CLK_TCK));
  }
  return process;
}

}  // namespace

std::map<int, Process> descendants() {
  std::multimap<int, std::pair<int, Process>> by_parent;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    const int id = std::stoi(name);
    if (const auto process = read_status(id)) by_parent.insert({process->parent, {id, *process}});
  }
  std::map<int, Process> found;
  for (std::vector<int> parents{getpid()}; !parents.empty();) {
    const auto [first, last] = by_parent.equal_range(parents.back());
    parents.pop_back();
    for (auto child = first; child != last; ++child) {
      const auto [added, is_new] = found.insert(child->second);
      added->second.command = contents_of(added->first, "cmdline");
      if (is_new) parents.push_back(added->first);
    }
  }
  return found;
}

std::vector<int> lineage_of(int process) {
  std::vector<int> lineage{process};
  while (const std::optional<Process> last = read_status(lineage.back())) {
    lineage.push_back(last->parent);
  }
  return lineage;
}

std::optional<ThreadTimes> times_of(int process) {
  constexpr double kNanosecond = 1e-9;
  ThreadTimes times;
  std::istringstream line(contents_of(process, "schedstat"));
  if (!(line >> times.running >> times.waiting_for_a_core)) return std::nullopt;
  return ThreadTimes{times.running * kNanosecond, times.waiting_for_a_core * kNanosecond};
}

void kill_process(int process) { kill(process, SIGKILL); }

}  // namespace manyrank::sim::os
