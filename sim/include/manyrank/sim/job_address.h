#pragma once

#include <map>
#include <optional>
#include <string>

namespace manyrank::sim {

// How a process finds its job. It inherits this in MANYRANK_JOB, MANYRANK_NODE and MANYRANK_ON.
struct JobAddress {
  std::string server;  // for join_job()
  int devices = 0;     // on this process's node
  int node = 0;
  bool on_gpu = false;

  // Nothing if this process is in no job. Throws std::invalid_argument for a malformed variable.
  static std::optional<JobAddress> from_environment();

  // What to put in a process's environment, so that from_environment() gives this address there.
  [[nodiscard]] std::map<std::string, std::string> variables() const;

  bool operator==(const JobAddress&) const = default;
};

}  // namespace manyrank::sim
