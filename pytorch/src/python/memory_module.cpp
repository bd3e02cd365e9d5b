#include "python/memory_module.h"

#include <torch/csrc/utils/pybind.h>

#include "device/allocation.h"
#include "device/dry/blank_tensors.h"
#include "device/dry/contents.h"
#include "device/dry/shapes.h"
#include "device/runtime.h"
#include "distributed/partial_gloo.h"

namespace manyrank::pytorch {
namespace {

constexpr c10::DispatchKeySet kWrappers =
    c10::functorch_transforms_ks | c10::DispatchKeySet(c10::DispatchKey::Functionalize);

void set_role(const c10::Storage& storage, sim::MemoryRole role) {
  device_owner().with_memory(
      [&](sim::DeviceMemory& memory) { memory.set_role(storage.data(), role); });
}

// Returns the tensors that have no bytes now, as when FSDP has freed them.
std::vector<at::Tensor> set_role_of_tensors(const std::vector<at::Tensor>& tensors,
                                            sim::MemoryRole role) {
  std::vector<at::Tensor> emptied;
  for (const at::Tensor& tensor : tensors) {
    const c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
    // Fake and functional tensors say that they are on a device too.
    if (impl->is_python_dispatch() || !tensor.is_cuda() || !tensor.has_storage() ||
        impl->key_set().has_any(kWrappers))
      continue;
    tensor.storage().nbytes() != 0 ? set_role(tensor.storage(), role) : emptied.push_back(tensor);
  }
  return emptied;
}

// No other thread runs while the list of all objects exists. One that was filling a tuple would
// fail.
py::list instances_of(const py::type& base) {
  py::list found;
  for (const py::handle object : py::module_::import("gc").attr("get_objects")()) {
    if (PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(base.ptr())) != 0)
      found.append(object);
  }
  return found;
}

void bind_dry_run(py::module_ module) {
  module.def("switch_on", &dry::switch_on);
  module.def("leave_cpu_tensors_blank", &dry::leave_cpu_tensors_blank);
  module.def("allow_floats", &dry::allow_floats);
  module.def("note_written", [](const at::Tensor& tensor) {
    const dry::Block block(tensor);
    block.set(block.contents());
  });
  module.def("is_on", &dry::is_on);
  module.def("set_passes_objects", &dry::set_passes_objects);
  module.def("can_be_blank", &dry::can_be_blank);
  module.def("can_run_on_zeros", &dry::can_run_on_zeros);
  module.def("was_written",
             [](const at::Tensor& tensor) { return dry::Block(tensor).was_written(); });
  module.def("make_readable", [](const at::Tensor& tensor) { return dry::make_readable(tensor); });
  module.def("partial_gloo", &partial_gloo);
}

}  // namespace

void bind_memory(py::module_& module) {
  py::enum_<sim::MemoryRole>(module, "MemoryRole", py::module_local())
      .value("parameter", sim::MemoryRole::parameter)
      .value("gradient", sim::MemoryRole::gradient)
      .value("optimizer_state", sim::MemoryRole::optimizer_state);
  module.def("instances_of", &instances_of);
  module.def("set_role", &set_role_of_tensors);
  module.def("set_role_of_storage", &set_role);
  module.def("take_new_peak", [] {
    return device_owner().with_memory(
        [](sim::DeviceMemory& memory) { return memory.take_new_peak(); });
  });
  module.def("send_memory", [] { job_context().send_memory(); });
  module.def("allocated_size", [](std::uint64_t block) {
    return device_owner().with_memory([&](const sim::DeviceMemory& memory) {
      return memory.charge_of(sim::pointer_at(sim::Address{block})).bytes;
    });
  });
  module.def("change_allocator_settings", &change_allocator_settings);
  module.def("set_allocations_counted", &set_allocations_counted);
  bind_dry_run(module.def_submodule("dry"));
}

}  // namespace manyrank::pytorch
