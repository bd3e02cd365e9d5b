#pragma once

#include <ATen/core/Generator.h>

namespace manyrank::pytorch {

// A device generator has CUDA's state: the seed and the offset of a Philox generator.
at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

struct PhiloxState {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;  // in 32-bit words, and a multiple of 4
};
// Returns the state, and advances the offset by `words`, a multiple of 4.
PhiloxState reserve_words(const at::Generator& generator, std::uint64_t words);

// Equal for two device generators if they share their state.
const void* state_identity(const at::Generator& generator);

// The CPU generator for one random op whose numbers are not a GPU's. It depends on the state alone,
// which it advances.
at::Generator draw_cpu_generator(const at::Generator& generator);

}  // namespace manyrank::pytorch
