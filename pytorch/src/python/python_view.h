#pragma once

#include <memory>
#include <unordered_map>

#include "device/program_view.h"
#include "python/python_runtime.h"

namespace manyrank::pytorch {

// Answers from the frames of the calling thread, and so adds none of its own to them.
class PythonView final : public ProgramView {
 public:
  PythonView(std::shared_ptr<PythonRuntime> runtime, pybind11::object may_catch)
      : runtime_(std::move(runtime)), may_catch_(std::move(may_catch)) {}

  sim::Site reading_line() override;
  bool is_printing() override;
  std::string owner_of_call() override;
  bool may_catch() override;

  // DDP reduces gradients with no Python frame, so the parameter whose gradient is ready tells the
  // module. `parameter` is the address of its TensorImpl. An empty owner forgets it.
  void set_owner(std::uintptr_t parameter, std::string owner);

 private:
  [[nodiscard]] std::string owner_of_gradient() const;

  std::shared_ptr<PythonRuntime> runtime_;
  pybind11::object may_catch_;
  std::unordered_map<std::uintptr_t, std::string> owners_;  // under the GIL
};

}  // namespace manyrank::pytorch
