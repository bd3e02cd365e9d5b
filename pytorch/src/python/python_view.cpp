#include "python/python_view.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <array>

#include "python/frames.h"

namespace manyrank::pytorch {
namespace {

namespace py = pybind11;

bool contains(const std::string& path, const char* part) {
  return path.find(part) != std::string::npos;
}

// The rest of torch and of manyrank reads values for its own ends.
bool reads_for_its_caller(const std::string& path) {
  constexpr std::array kParts{"/torch/_tensor.py",         "/torch/amp/",
                              "/torch/functional.py",      "/torch/utils/_device.py",
                              "/torch_compat/registry.py", "/torch_compat/pinned_"};
  return std::ranges::any_of(kParts, [&](const char* part) { return contains(path, part); });
}

// A thread that Python does not know has no frames.
bool has_frames() { return Py_IsInitialized() != 0 && PyGILState_GetThisThreadState() != nullptr; }

py::object member_of(const py::handle& object, const char* name) {
  return py::getattr(object, name, py::none());
}

std::string class_name(const py::handle& object) { return Py_TYPE(object.ptr())->tp_name; }

// fully_shard() gives a module a new class, with this prefix.
std::string fsdp2_name(const py::object& group) {
  const py::object modules = member_of(group, "modules");
  if (modules.is_none() || py::len(modules) == 0) return {};
  std::string kind = class_name(*modules.begin());
  if (kind.starts_with("FSDP")) kind.erase(0, 4);
  const py::object path = member_of(group, "_module_fqn");
  return "FSDP(" + (py::bool_(path) ? path.cast<std::string>() + ": " : "") + kind + ")";
}

// The root's name for each FSDP1 module is known only to its debugging aids.
std::string fsdp1_name(const py::object& handle) {
  const py::object module = member_of(handle, "_fully_sharded_module");
  if (module.is_none()) return {};
  const py::object index = member_of(handle, "_handle_index");
  return "FSDP(" + (index.is_none() ? "" : "unit " + std::string(py::str(index)) + ": ") +
         class_name(module) + ")";
}

std::string owner_in(const py::object& frame, const std::string& path) {
  if (path.ends_with("/nn/parallel/distributed.py")) {
    const py::object ddp = frames::variable(frame, "self");
    const py::object modules = member_of(ddp, "_modules");
    if (modules.is_none() || !modules.contains("module")) return {};
    return "DDP(" + class_name(modules["module"]) + ")";
  }
  if (path.ends_with("/_fsdp_param_group.py")) return fsdp2_name(frames::variable(frame, "self"));
  if (path.ends_with("/fsdp/_flat_param.py")) return fsdp1_name(frames::variable(frame, "self"));
  if (path.ends_with("/fsdp/_runtime_utils.py"))
    return fsdp1_name(frames::variable(frame, "handle"));
  return {};
}

}  // namespace

sim::Site PythonView::reading_line() {
  if (!has_frames()) return {};
  const py::gil_scoped_acquire gil;
  for (py::object frame = frames::innermost(); frame; frame = frames::caller_of(frame)) {
    const PythonRuntime::File& file = runtime_->file_of(frame);
    if (file.grade != FileGrade::framework) return {file.path, frames::line_of(frame)};
    if (!reads_for_its_caller(file.path)) break;
  }
  return {};
}

bool PythonView::is_printing() {
  if (!has_frames()) return false;
  const py::gil_scoped_acquire gil;
  const py::object frame = frames::innermost();
  return frame && runtime_->file_of(frame).path.ends_with("/torch/_tensor_str.py");
}

std::string PythonView::owner_of_call() {
  if (!has_frames()) return {};
  const py::gil_scoped_acquire gil;
  try {
    for (py::object frame = frames::innermost(); frame; frame = frames::caller_of(frame)) {
      const PythonRuntime::File& file = runtime_->file_of(frame);
      // A call of the program's own, or of a layer such as SyncBatchNorm, is not the wrapper's.
      if (file.grade != FileGrade::framework || contains(file.path, "/torch/nn/modules/"))
        return {};
      if (contains(file.path, "/torch/autograd/graph.py")) return owner_of_gradient();
      if (std::string owner = owner_in(frame, file.path); !owner.empty()) return owner;
    }
  } catch (const py::error_already_set&) {  // NOLINT(bugprone-empty-catch): it only has no name
  }
  return {};
}

std::string PythonView::owner_of_gradient() const {
  const auto node = torch::autograd::get_current_node();
  const auto* const leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get());
  if (leaf == nullptr) return {};
  const auto found =
      owners_.find(reinterpret_cast<std::uintptr_t>(leaf->variable.unsafeGetTensorImpl()));
  return found != owners_.end() ? found->second : "";
}

void PythonView::set_owner(std::uintptr_t parameter, std::string owner) {
  if (owner.empty()) {
    owners_.erase(parameter);
  } else {
    owners_[parameter] = std::move(owner);
  }
}

bool PythonView::may_catch() {
  if (!has_frames()) return true;
  const py::gil_scoped_acquire gil;
  return may_catch_().cast<bool>();
}

}  // namespace manyrank::pytorch
