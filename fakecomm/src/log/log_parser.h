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
  struct Process {
    std::string host;
    ChoiceReader choices;
    std::map<std::string, std::string, std::less<>> ids;  // by a communicator's address
  };
  using Thread = std::tuple<std::size_t, int, int>;  // its process, its id and its device

  std::size_t process_of(const LogMessage& message);
  void read(const LogMessage& message);
  void read_version(Scanner text);
  bool read_setting(Scanner text);
  bool read_life_cycle(Scanner text, const Thread& thread);
  // The member that the thread is making.
  MemberLog& member_of(const Thread& thread);
  void note_first_rank(MemberLog& member);

  NcclLog log_;
  int files_ = 0;
  std::deque<Process> processes_;
  std::multimap<int, std::size_t> by_pid_;
  std::deque<MemberLog> members_;
  std::map<Thread, MemberLog*> making_;
};

}  // namespace manyrank::fakecomm
