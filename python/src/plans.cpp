#include "plans.h"

#include <pybind11/stl.h>

#include "manyrank/fakecomm/nccl_log.h"

namespace manyrank {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

// The numbers of its op, type and reduction, its count and its root.
using CallFields = std::tuple<int, int, int, std::uint64_t, int>;

py::list children_in(const std::vector<fakecomm::Tree>& trees) {
  py::list list;
  for (const fakecomm::Tree& tree : trees) list.append(tree.children);
  return list;
}

// Under the profile of the environment.
py::list describe_plans(const std::vector<CallFields>& given, const std::vector<int>& nodes,
                        const std::vector<int>& job_ranks) {
  std::vector<fakecomm::Call> calls;
  calls.reserve(given.size());
  for (const auto& [op, type, reduction, count, root] : given) {
    calls.push_back({.op = static_cast<fakecomm::Op>(op),
                     .type = static_cast<kernels::DataType>(type),
                     .count = count,
                     .peer = root,
                     .reduce_op = static_cast<kernels::ReduceOp>(reduction)});
  }
  py::list list;
  for (const auto& planned :
       plan_group(fakecomm::Profile::from_environment(), calls, nodes, job_ranks)) {
    std::map<int, std::uint64_t> parts;
    for (const fakecomm::Segment& segment : planned.plan.segments) {
      parts[segment.channel] += segment.end - segment.begin;
    }
    const double share = 1.0 / static_cast<double>(nodes.size());
    list.append(py::dict("algorithm"_a = static_cast<int>(planned.algorithm),
                         "protocol"_a = static_cast<int>(planned.protocol), "parts"_a = parts,
                         "chunk"_a = planned.plan.chunk, "rings"_a = planned.plan.rings,
                         "trees"_a = children_in(planned.plan.trees),
                         "scale"_a = to_element(calls[list.size()].type, share),
                         "obstacle"_a = planned.obstacle, "assumptions"_a = planned.assumptions));
  }
  return list;
}

py::dict describe_log(const std::string& files) {
  const auto log = fakecomm::read_nccl_log(files);
  py::list communicators;
  for (const fakecomm::LoggedCommunicator& logged : log->communicators) {
    communicators.append(py::dict("ranks"_a = logged.job_ranks, "nodes"_a = logged.nodes,
                                  "channels"_a = logged.channels, "rings"_a = logged.rings,
                                  "trees"_a = children_in(logged.trees),
                                  "sizes"_a = logged.choices.size()));
  }
  return py::dict("version"_a = log->version, "communicators"_a = communicators);
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("plan_group", &describe_plans);
  module.def("read_nccl_log", &describe_log);
}

}  // namespace manyrank
