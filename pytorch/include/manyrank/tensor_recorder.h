#pragma once

// Parity for LibTorch tensors, on any device and under any communicator.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "manyrank/parity/check.h"

namespace manyrank::parity {

// A rank's part of one parameter.
struct Parameter {
  std::string name;
  at::Tensor value;
  at::Tensor gradient;           // if undefined, value.grad()
  std::optional<Layout> layout;  // if none, the rank holds all of it
};

// Indices `begin` to `begin + size` of one dimension of a whole of that shape.
Layout slice_of(Shape whole, int dim, std::int64_t begin, std::int64_t size);

// One rank's recorder. For a rerun it also perturbs the sums that this thread computes, for as long
// as it lives. Not thread-safe.
class TensorRecorder {
 public:
  TensorRecorder(const Errand& errand, int rank);
  TensorRecorder(const TensorRecorder&) = delete;
  TensorRecorder& operator=(const TensorRecorder&) = delete;
  ~TensorRecorder();

  // Records the parameters and their gradients, calls `update`, and records the parameters again.
  // In a reference, it overwrites them with those of the run under test.
  void step(const std::vector<Parameter>& parameters, const std::function<void()>& update);
  // A loss or an activation.
  void record(const std::string& name, const at::Tensor& tensor, std::optional<Layout> layout = {});

  // The general form. It fills in the type.
  void record(Entry entry, const at::Tensor& tensor);
  Recorder& untyped() { return recorder_; }

 private:
  class Noise;

  Recorder recorder_;
  std::unique_ptr<Noise> noise_;
};

// Compares the run that TensorRecorders have written to `run` with what `reference` trains on the
// calling thread. That is called several times, and must do the same each time.
Verdict check(const std::filesystem::path& run,
              const std::function<void(TensorRecorder&)>& reference);

// A folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace manyrank::parity
