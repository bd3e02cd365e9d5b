#include "ring_log.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "manyrank/fakecomm/plan.h"

namespace manyrank::fakecomm {

void log_rings(const Profile& profile, int ranks) {
  const char* const level = std::getenv("NCCL_DEBUG");
  const char* const pattern = std::getenv("NCCL_DEBUG_FILE");
  if (level == nullptr || pattern == nullptr || std::string_view(level) != "INFO") return;
  std::string path = pattern;
  for (const auto& [mark, text] :
       {std::pair("%h", std::string("manyrank")), {"%p", std::to_string(getpid())}}) {
    if (const std::size_t at = path.find(mark); at != std::string::npos) path.replace(at, 2, text);
  }
  const Plan plan =
      make_plan({.rings = profile.rings}, {.op = Op::reduce}, std::vector<int>(ranks));
  std::ofstream file(path, std::ios::app);
  for (int channel = 0; channel < profile.channels; ++channel) {
    file << fmt::format("manyrank NCCL INFO Channel {:02}/{:02} : {}\n", channel, profile.channels,
                        fmt::join(plan.rings[channel % plan.rings.size()], " "));
  }
}

}  // namespace manyrank::fakecomm
