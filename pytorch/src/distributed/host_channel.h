#pragma once

#include <string>
#include <vector>

#include "distributed/communicators.h"

namespace manyrank::pytorch {

// A communicator for bytes in host memory. It needs no device, and the engine sees its waits.
class HostChannel {
 public:
  // Holds the thread until all members have come. `purpose` names the call in a finding.
  HostChannel(const GroupIdentity& identity, const std::string& purpose);

  // Every member's bytes, in rank order.
  [[nodiscard]] std::vector<std::string> exchange(const std::string& own,
                                                  const std::string& purpose) const;
  // Holds the thread until the call, whose buffers are in host memory, has finished.
  void run(fakecomm::Call call) const;

 private:
  [[nodiscard]] std::string gather(const std::string& own, const std::string& purpose) const;

  fakecomm::Communicator communicator_;
};

}  // namespace manyrank::pytorch
