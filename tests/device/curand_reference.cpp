// The CUDA toolkit's own Philox generator, compiled for the host. test_random.py loads it.

#define QUALIFIERS static inline
#include <cuda_runtime.h>
// It needs the runtime's types.
#include <curand_kernel.h>

#include <cstdint>
#include <cstring>

// For each of the threads and then each of its rounds, writes the 16 bytes of one call.
extern "C" void draw(int kind, std::uint64_t seed, std::uint64_t offset, int threads, int rounds,
                     char* out) {
  const auto put = [&](const auto& drawn) {
    std::memcpy(out, &drawn, sizeof(drawn));
    out += sizeof(drawn);
  };
  for (int thread = 0; thread < threads; ++thread) {
    curandStatePhilox4_32_10_t state;
    curand_init(seed, thread, offset, &state);
    for (int round = 0; round < rounds; ++round) {
      if (kind == 0) put(curand4(&state));
      if (kind == 1) put(curand_uniform4(&state));
      if (kind == 2) put(curand_uniform2_double(&state));
      if (kind == 3) put(curand_normal4(&state));
      if (kind == 4) put(curand_normal2_double(&state));
    }
  }
}
