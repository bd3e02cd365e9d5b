#include "python/graph_module.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "device/cuda_graph.h"
#include "device/runtime.h"
#include "device/tensor_twins.h"

namespace manyrank::pytorch {
namespace {

// For a kernel that Python runs itself, on the storages of these tensors.
void capture_kernel(std::string name, const std::vector<at::Tensor>& tensors,
                    const py::function& run) {
  std::vector<sim::Access> accesses;
  accesses.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) accesses.push_back(extent_of(tensor, false));
  // Graphs are replayed and destroyed with the GIL.
  capture_work(current_stream(-1), std::move(name), std::move(accesses), [run] { run(); });
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<GraphPool, std::shared_ptr<GraphPool>>(module, "GraphPool").def(py::init());
  py::class_<CudaGraph, std::shared_ptr<CudaGraph>>(module, "CudaGraph")
      .def(py::init())
      .def("add_generator", &CudaGraph::add_generator)
      .def("begin_capture", torch::wrap_pybind_function(&CudaGraph::begin_capture))
      .def("end_capture", torch::wrap_pybind_function(&CudaGraph::end_capture))
      .def("replay", &CudaGraph::replay)
      .def("is_captured", &CudaGraph::is_captured);
  module.def("is_capturing", [] {
    return CudaGraph::may_capture() && CudaGraph::capturing(current_stream(-1)) != nullptr;
  });
  module.def("unowned", [](const at::Tensor& tensor) { return unowned_twins().of(tensor); });
  module.def("capture_kernel", &capture_kernel);
}

}  // namespace manyrank::pytorch
