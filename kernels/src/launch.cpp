#include "kernel_body.h"

namespace manyrank::kernels {

void run_on_host(const Launch& launch) {
  with_arithmetic(launch.type, [&]<typename A>(A) {
    const std::uint64_t threads = PackFold<A>::groups(launch) * kThreadsPerGroup;
    for (int block = 0; block < launch.blocks; ++block) {
      for (std::uint64_t thread = 0; thread < threads; ++thread) {
        PackFold<A>::run(launch, thread, block);
      }
    }
  });
}

}  // namespace manyrank::kernels
