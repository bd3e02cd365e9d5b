#include "python/python_runtime.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <csignal>

#include "device/allocation.h"
#include "device/runtime.h"
#include "distributed/gloo_work.h"
#include "python/frames.h"

namespace manyrank::pytorch {
namespace {

namespace py = pybind11;

thread_local const sim::Site* given_line = nullptr;

// Only the threading module's threads count: autograd's idle ones have thread states too.
bool has_other_threads() {
  PyObject* const threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  return threading != nullptr && py::len(py::getattr(threading, "_active", py::tuple())) > 1;
}

}  // namespace

FileGrade PythonRuntime::grade(std::string_view file) const {
  for (const auto& [prefix, grade] : prefixes_) {
    if (file.starts_with(prefix)) return grade;
  }
  return FileGrade::user;
}

const PythonRuntime::File& PythonRuntime::file_of(const py::object& frame) {
  constexpr std::size_t kMostFiles = 4096;  // generated code has a new name each time
  const py::object code = frames::own(PyFrame_GetCode(frames::as_frame(frame)));
  PyObject* const name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  if (const auto known = files_.find(name); known != files_.end()) return known->second;
  if (files_.size() >= kMostFiles) files_.clear();
  // The bytes of the path, which need not be UTF-8.
  const py::error_scope pending_exception;
  const py::object bytes = frames::own(PyUnicode_EncodeFSDefault(name));
  const std::string path = bytes ? PyBytes_AsString(bytes.ptr()) : "<unknown>";
  return files_[name] = {py::reinterpret_borrow<py::object>(name), path, grade(path)};
}

sim::Site PythonRuntime::users_line() {
  sim::Site site;
  FileGrade best = FileGrade::framework;
  note_library_line({});
  if (given_line != nullptr) return *given_line;
  for (py::object frame = frames::innermost(); frame; frame = frames::caller_of(frame)) {
    const File& file = file_of(frame);
    if (file.grade <= best) continue;
    if (best == FileGrade::library) note_library_line(site);
    best = file.grade;
    site = {file.path, frames::line_of(frame)};
    if (best == FileGrade::user) break;
  }
  return site;
}

void PythonRuntime::call_at(const sim::Site& line, const py::function& function) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(given_line, &line)] { given_line = outer; });
  function();
}

sim::LanguageRuntime::Caller PythonRuntime::caller() {
  if (Py_IsInitialized() == 0) return {};
  const py::gil_scoped_acquire gil;
  note_call();
  return {users_line(), !is_thread_rank() && has_other_threads()};
}

sim::Site PythonRuntime::site(bool while_freeing) {
  // A thread that Python does not know has no frames, and may be one that the GIL's holder awaits.
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  if (while_freeing && ThreadRank::is_freeing_for_another()) return {};
  const py::gil_scoped_acquire gil;
  return users_line();
}

bool PythonRuntime::is_in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

void PythonRuntime::die() {
  if (!is_thread_rank()) (void)std::raise(SIGKILL);
}

void PythonRuntime::take_turns_with(py::object leave, py::object enter) {
  leave_ = std::move(leave);
  enter_ = std::move(enter);
}

void PythonRuntime::block(const std::function<bool()>& attempt) {
  if (Py_IsInitialized() == 0) return LanguageRuntime::block(attempt);
  if (!is_thread_rank()) return hold(attempt);
  const py::gil_scoped_acquire gil;
  leave_();
  try {
    hold(attempt);
  } catch (...) {
    enter_();
    throw;
  }
  enter_();
}

void PythonRuntime::hold(const std::function<bool()>& attempt) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  if (attempt()) return;
  const auto go_on = c10::make_scope_exit([&] {
    const py::gil_scoped_acquire gil;
    held_threads_.erase(PyThread_get_thread_ident());
    set_idle_threads(0);
  });
  do {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    held_threads_.insert(PyThread_get_thread_ident());
    set_idle_threads(count_idle_threads());
  } while (!attempt());
}

int PythonRuntime::count_idle_threads() {
  if (is_thread_rank() || !count_idle_) return 0;
  const std::map<std::uint64_t, bool> counted = counted_threads();
  const bool in_host_call = InHostCall::is_any() && has_other_threads();
  if (counted.size() < 2 && !in_host_call) return 0;
  return count_idle_(counted, held_threads_, in_host_call).cast<int>();
}

void PythonRuntime::set_idle_threads(int count) {
  const int change = std::exchange(idle_threads_, count) - count;
  if (change != 0) job_context().post(sim::CountThread{change});
}

}  // namespace manyrank::pytorch
