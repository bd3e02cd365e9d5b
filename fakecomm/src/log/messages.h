#pragma once

// Finds NCCL's messages among all else that a job and its launcher have printed.

#include <functional>
#include <istream>
#include <string_view>

namespace manyrank::fakecomm {

// From "HOST:PID:THREAD [DEVICE] NCCL INFO TEXT". Other output may have cut the text short, and
// may be glued to its end or to the start of the host.
struct LogMessage {
  std::string_view host;  // empty, and the next two 0, if the line has only a device
  int pid = 0;
  int thread = 0;
  int device = -1;  // -1 for the line with the version, which has only its text
  std::string_view text;
};

// The views last only during the call.
void for_each_message(std::istream& file, const std::function<void(const LogMessage&)>& use);

}  // namespace manyrank::fakecomm
