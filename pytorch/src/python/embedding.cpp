#include "python/embedding.h"

#include <pybind11/pybind11.h>

namespace manyrank::pytorch {
namespace {

namespace py = pybind11;

// Only the threading module's threads count: autograd's idle ones have thread states too.
bool has_other_threads() {
  PyObject* const threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  return threading != nullptr && py::len(py::getattr(threading, "_active", py::tuple())) > 1;
}

PyFrameObject* as_frame(const py::object& frame) {
  return reinterpret_cast<PyFrameObject*>(frame.ptr());
}

template <typename T>
py::object own(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

// The bytes of the path, which need not be UTF-8.
std::string file_of(const py::object& frame) {
  const py::object code = own(PyFrame_GetCode(as_frame(frame)));
  PyObject* const name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  const py::object bytes = own(PyUnicode_EncodeFSDefault(name));
  if (!bytes) throw py::error_already_set();
  return PyBytes_AsString(bytes.ptr());
}

}  // namespace

FileGrade PythonEmbedding::grade(std::string_view file) const {
  for (const auto& [prefix, grade] : prefixes_) {
    if (file.starts_with(prefix)) return grade;
  }
  return FileGrade::user;
}

sim::Embedding::Caller PythonEmbedding::caller() {
  if (Py_IsInitialized() == 0) return {};
  const py::gil_scoped_acquire gil;
  Caller caller{.bystanders = has_other_threads()};
  FileGrade best = FileGrade::framework;
  for (py::object frame = own(PyThreadState_GetFrame(PyThreadState_Get()));
       frame && best != FileGrade::user; frame = own(PyFrame_GetBack(as_frame(frame)))) {
    std::string file = file_of(frame);
    if (const FileGrade found = grade(file); found > best) {
      best = found;
      caller.site = {std::move(file), PyFrame_GetLineNumber(as_frame(frame))};
    }
  }
  return caller;
}

void PythonEmbedding::block(const std::function<bool()>& attempt) {
  if (Py_IsInitialized() == 0) return Embedding::block(attempt);
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  while (!attempt()) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

}  // namespace manyrank::pytorch
