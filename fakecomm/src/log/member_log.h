#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "log/scanner.h"
#include "manyrank/fakecomm/nccl_log.h"

namespace manyrank::fakecomm {

// What one member of a communicator has logged while it was made. Other output may have cut any
// line short, so a number counts only if NCCL's next word follows it, or if the others confirm it.
struct MemberLog {
  struct TreeNode {
    std::vector<int> children;
    int parent = -1;  // may be cut short
  };

  // Takes a message of the thread that makes the communicator. False if it says nothing of use.
  bool read(Scanner text);

  std::size_t process = 0;
  int device = 0;
  std::string address;  // of its ncclComm
  std::string id;       // equal on all members, if the log has one
  int rank = -1;
  const LoggedVariables* variables = nullptr;  // of its process
  LoggedCommunicator known;                    // its counts, threads and choices

  // By channel.
  std::map<int, std::vector<int>> rings;  // from rank 0, which cuts long ones short
  std::map<int, int> ring_predecessors;
  std::map<int, TreeNode> trees;

 private:
  bool read_ring(Scanner text);
  bool read_trees(Scanner text);
  bool read_threads(Scanner text);

  std::vector<std::optional<Algorithm>> columns_;  // of the table that is being printed
};

// Puts the members of each communicator together.
std::vector<LoggedCommunicator> join_members(const std::vector<const MemberLog*>& members);

}  // namespace manyrank::fakecomm
