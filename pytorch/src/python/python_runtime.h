#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "manyrank/sim/link.h"

namespace manyrank::pytorch {

// How much a source file is the user's own. A site is the innermost frame of the highest grade.
enum class FileGrade : std::uint8_t { framework, library, user };

// Python as a context sees it: the user's line, the GIL and signals.
class PythonRuntime final : public sim::LanguageRuntime {
 public:
  // Paths that begin with a prefix get its grade. The first match counts.
  using Prefixes = std::vector<std::pair<std::string, FileGrade>>;

  explicit PythonRuntime(Prefixes prefixes) : prefixes_(std::move(prefixes)) {}

  [[nodiscard]] FileGrade grade(std::string_view file) const;

  Caller caller() override;
  sim::Site site(bool while_freeing) override;
  bool is_in_backward() override;
  void die() override;
  void block(const std::function<bool()>& attempt) override;

  // When ranks are threads, one calls the first before it is held, and the second after.
  void take_turns_with(pybind11::object leave, pybind11::object enter);

  // While a thread is held, this tells how many of the others cannot act; see idle_threads.py.
  void count_idle_threads_with(pybind11::object count) { count_idle_ = std::move(count); }

  struct File {
    pybind11::object name;  // keeps its address from being reused
    std::string path;
    FileGrade grade{};
  };

  // Needs the GIL. The result is valid until the next call.
  const File& file_of(const pybind11::object& frame);

  // What the function does is put down to that line, as a graph's replay is to its capture.
  static void call_at(const sim::Site& line, const pybind11::function& function);

 private:
  // These need the GIL.
  sim::Site users_line();
  int count_idle_threads();
  void set_idle_threads(int count);

  void hold(const std::function<bool()>& attempt);

  Prefixes prefixes_;
  std::unordered_map<PyObject*, File> files_;
  pybind11::object leave_;
  pybind11::object enter_;
  pybind11::object count_idle_;
  std::set<std::uint64_t> held_threads_;  // those that have been held for more than a moment
  int idle_threads_ = 0;                  // that the engine has been told not to count
};

}  // namespace manyrank::pytorch
