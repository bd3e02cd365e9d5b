#pragma once

// What the log of a real job says about its orders of reduction. See docs/like.md.

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "manyrank/fakecomm/plan.h"

namespace manyrank::fakecomm {

using Method = std::pair<Algorithm, Protocol>;
// The bytes are those of one block.
using CallSize = std::pair<Op, std::uint64_t>;

// One line of the TUNING subsystem. The fields after the channels need the COLL subsystem too.
struct LoggedChoice {
  Method method;
  int first_channel = 0;
  int last_channel = 0;
  bool may_be_of_another = false;  // its process is rank 0 of several communicators
  std::optional<std::pair<DataType, ReduceOp>> arithmetic;
  std::uint64_t group = 0;  // the sum of fingerprint() over its group's calls; 0 if unknown

  auto operator<=>(const LoggedChoice&) const = default;
};

std::uint64_t fingerprint(CallSize size);

// What the ENV subsystem has shown of some processes.
struct LoggedVariables {
  bool are_shown = false;
  std::array<std::uint64_t, 3> buffer_bytes{};  // by Protocol; 0 unless a variable has set it
};

// A count that the log lacks is 0.
struct LoggedCommunicator {
  int ranks = 0;
  int nodes = 0;
  int channels = 0;
  std::vector<int> job_ranks;  // each member's rank in the job, or -1 if the log does not settle it
  bool has_first_rank = false;
  // One for each channel. It is empty if the log lacks a part of it.
  std::vector<std::vector<int>> rings;
  std::vector<Tree> trees;
  int first_cut_tree = Profile::kMaxChannels;  // the first channel that a line had no room for
  LoggedVariables variables;
  // A channel is worth using for the product of these two, in bytes.
  std::map<Method, std::uint64_t> threads;
  std::map<Method, std::uint64_t> thread_thresholds;
  std::map<CallSize, std::set<LoggedChoice>> choices;
};

struct NcclLog {
  int version = 0;         // as NCCL_VERSION_CODE
  bool has_tuner = false;  // a plugin, which may overrule the number of channels
  bool has_choices = false;
  bool has_older_choices = false;                 // as before NCCL 2.24, without their channels
  std::vector<LoggedCommunicator> communicators;  // those of several ranks
};

// `files` is a file, a folder or a shell pattern, or several with commas between them. Throws
// std::invalid_argument if one cannot be read, or is no log of NCCL's. The process keeps the
// result, and reads again only if a file has changed.
std::shared_ptr<const NcclLog> read_nccl_log(const std::string& files);

// What read_nccl_log() last gave for `files`, so that a job has one log from start to end.
std::shared_ptr<const NcclLog> recall_nccl_log(const std::string& files);

}  // namespace manyrank::fakecomm
