#pragma once

#include <ATen/record_function.h>

#include "manyrank/tensor_recorder.h"

namespace manyrank::parity {

// The ops that Noise lists by name, but that this torch does not have.
std::vector<std::string> unknown_noisy_ops();

// Perturbs the result of each op that a parallel run would round differently. It does so in the
// op's own type, so autocast and mixed precision get the noise of what they compute in.
class TensorRecorder::Noise {
 public:
  explicit Noise(int rerun);
  Noise(const Noise&) = delete;
  Noise& operator=(const Noise&) = delete;
  ~Noise();

 private:
  at::CallbackHandle callback_;
};

}  // namespace manyrank::parity
