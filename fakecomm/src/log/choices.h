#pragma once

// NCCL's line for a choice names no communicator, type or group. The lines of the COLL subsystem
// do, and those of a group come just before its choices.

#include <map>
#include <optional>
#include <vector>

#include "log/member_log.h"

namespace manyrank::fakecomm {

// Reads the calls of one process, and gives each choice to the communicators that it may be of.
class ChoiceReader {
 public:
  // Only rank 0 logs its choices. The member must outlive this object.
  void add(MemberLog& first_rank);
  void remove(std::string_view address);

  // Each of these returns false if the message is of another kind.
  bool read_call(Scanner text);
  bool read_choice(Scanner text, int device);

  // Call after the last message.
  void finish();

 private:
  // The calls of one size in a group.
  struct Awaited {
    int choices = 0;
    std::optional<std::pair<DataType, ReduceOp>> arithmetic;  // unless they differ in it
    bool is_contested = false;  // another communicator has awaited that size at the same time
  };

  // A live communicator, and its latest group.
  struct Live {
    MemberLog* member = nullptr;
    std::map<CallSize, Awaited> awaited;
    std::vector<std::pair<CallSize, LoggedChoice>> chosen;
    bool has_lost_choice = false;

    void end_group();
  };

  void assign(CallSize size, LoggedChoice choice, int device);

  std::vector<Live> live_;
  bool logs_calls_ = false;
};

}  // namespace manyrank::fakecomm
