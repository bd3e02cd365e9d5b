#pragma once

#include <deque>
#include <istream>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "log/choices.h"
#include "log/messages.h"

namespace manyrank::fakecomm {

// Reads the files of one job, in any order. It sorts the messages by the process and the thread
// that wrote them, since only those of one thread are in order.
class LogParser {
 public:
  // False if the file has no message of NCCL's. Throws std::invalid_argument if it contradicts the
  // files before it.
  bool read(std::istream& file);
  NcclLog finish();

 private:
  // A line that gives a process's rank in a communicator.
  struct Claim {
    int rank = 0;
    std::string host;
    int file = 0;
  };
  struct Process {
    std::string host;
    int file = 0;                          // in which it first came
    LoggedVariables* variables = nullptr;  // since it last started
    bool has_started = false;
    std::map<std::pair<std::string, int>, Claim> claims;  // by a commId and a device
    ChoiceReader choices;
    std::map<std::string, std::string, std::less<>> ids;  // by a communicator's address
  };
  using Thread = std::tuple<std::size_t, int, int>;  // its process, its id and its device

  [[nodiscard]] int pid_of(const LogMessage& message) const;
  std::size_t add_process(const LogMessage& message);
  std::size_t process_of(const LogMessage& message);
  // `taken`, unless the message shows that it is of a second process with a like name.
  std::size_t tell_apart(std::size_t taken, const LogMessage& message);
  void read(const LogMessage& message);
  void read_version(Scanner text);
  bool read_setting(Scanner text, Process& process);
  bool read_life_cycle(Scanner text, const Thread& thread);
  // The member that the thread is making.
  MemberLog& member_of(const Thread& thread);
  void note_first_rank(MemberLog& member);

  NcclLog log_;
  int files_ = 0;
  std::array<std::uint64_t, 3> buffer_bytes_{};  // that any process has set
  std::deque<LoggedVariables> variables_;
  std::deque<Process> processes_;
  std::multimap<int, std::size_t> by_pid_;
  std::deque<MemberLog> members_;
  std::map<Thread, MemberLog*> making_;
};

}  // namespace manyrank::fakecomm
