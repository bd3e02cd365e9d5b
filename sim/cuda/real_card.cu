// libmanyrank_cuda has a CUDA runtime of its own, linked statically. It shares the card's primary
// context, and so its streams and memory, with whichever runtime the program uses.

#include "manyrank/kernels/launch.h"
#include "runtime_card.h"

namespace manyrank::sim {
namespace {

// A thread that has made no other call of this runtime has no current context yet.
struct OnFirstDevice {
  OnFirstDevice() { cudaSetDevice(0); }
};

class RealCard final : public RuntimeCard<OnFirstDevice> {
 public:
  void reduce(Queue queue, const kernels::Launch& launch) override {
    const OnFirstDevice entry;
    check(static_cast<cudaError_t>(kernels::launch_on_gpu(launch, queue)));
  }
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Card* manyrank_open_card(std::string& why) {
  const cudaError_t result = cudaSetDevice(0);
  why = cudaGetErrorString(result);
  return result == cudaSuccess ? new RealCard : nullptr;
}

}  // namespace manyrank::sim
