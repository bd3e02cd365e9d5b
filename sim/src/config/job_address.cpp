#include "manyrank/sim/job_address.h"

#include "manyrank/sim/variables.h"

namespace manyrank::sim {

std::optional<JobAddress> JobAddress::from_environment() {
  const Variables variables;
  const std::optional<std::string> job = variables.text(variable::kJob);
  if (!job) return std::nullopt;
  const std::size_t colon = job->rfind(':');
  const int devices =
      colon == std::string::npos ? 0 : parse_number<int>(job->substr(colon + 1)).value_or(0);
  if (devices < 1) variables.refuse(variable::kJob, "an address that manyrank has set", *job);
  return JobAddress{.server = job->substr(0, colon),
                    .devices = devices,
                    .node = variables.number<std::uint16_t>(variable::kNode).value_or(0),
                    .on_gpu = variables.text(variable::kOn) == "gpu"};
}

std::map<std::string, std::string> JobAddress::variables() const {
  return {{variable::kJob, server + ':' + std::to_string(devices)},
          {variable::kNode, std::to_string(node)},
          {variable::kOn, on_gpu ? "gpu" : "cpu"}};
}

}  // namespace manyrank::sim
