#include "replay.h"

#include <pybind11/stl.h>

#include "manyrank/fakecomm/network.h"

namespace manyrank {
namespace {

namespace py = pybind11;

fakecomm::Op collective_named(std::string_view name) {
  for (int op = 0; op <= static_cast<int>(fakecomm::Op::all_to_all); ++op) {
    if (name_of(static_cast<fakecomm::Op>(op)) == name) return static_cast<fakecomm::Op>(op);
  }
  throw std::invalid_argument("there is no collective " + std::string(name));
}

// Types and reductions have NCCL's numbers. A rank with no output gets no bytes.
py::list carry_out_case(std::string_view collective, int type, int reduction,
                        kernels::ElementBits scale, std::uint64_t count, int root,
                        const std::vector<std::string>& inputs, std::vector<int> ring,
                        int architecture, std::uint64_t buffer_bytes) {
  const fakecomm::Call common{.op = collective_named(collective),
                              .type = static_cast<kernels::DataType>(type),
                              .count = count,
                              .peer = root,
                              .reduce_op = static_cast<kernels::ReduceOp>(reduction),
                              .scale = scale};
  const int ranks = static_cast<int>(inputs.size());
  std::vector<fakecomm::Call> calls(ranks, common);
  std::vector<std::string> outputs(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const auto [in, out] = shape_of(common, rank, ranks);
    if (inputs[rank].size() < in * count * size_of(common.type)) {
      throw std::invalid_argument("an input is too short");
    }
    outputs[rank].resize(out * count * size_of(common.type));
    if (in > 0) calls[rank].in = {{inputs[rank].data(), in * count}};
    if (out > 0) calls[rank].out = {{outputs[rank].data(), out * count}};
  }
  fakecomm::Profile profile{.rings = {std::move(ring)}, .architecture = architecture};
  profile.buffer_bytes[0] = buffer_bytes;
  carry_out(calls, profile);
  py::list results;
  for (const std::string& output : outputs) results.append(py::bytes(output));
  return results;
}

}  // namespace

void bind_replay(py::module_& module) { module.def("carry_out", &carry_out_case); }

}  // namespace manyrank
