#pragma once

#include <ATen/core/Generator.h>

namespace manyrank::pytorch {

// A device generator has CUDA's state, a seed and an offset, because DTensor and checkpoints rely
// on that. Its numbers are not CUDA's.
at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

// The CPU generator for one random op. It depends on the state alone, which it advances.
at::Generator draw_cpu_generator(const at::Generator& generator);

}  // namespace manyrank::pytorch
