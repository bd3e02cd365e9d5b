// The stand-in as the one card of a job on the GPU. It runs the kernel's body on the CPU, and
// knows the bytes that it uses, so a wait that the back end forgets shows as a race.

#include "api.h"
#include "manyrank/kernels/launch.h"
#include "runtime_card.h"

namespace manyrank::cuda {
namespace {

struct AlwaysOnCard : OnCard {
  AlwaysOnCard() : OnCard(true) {}
};

std::vector<sim::Access> accesses_of(const kernels::Launch& launch) {
  const std::size_t width = size_of(launch.type);
  const std::size_t bytes = launch.count * width;
  std::vector<sim::Access> accesses;
  for (int rank = 0; rank < launch.ranks; ++rank) {
    accesses.push_back({sim::address_of(launch.inputs[rank]), bytes * launch.blocks, false});
    if (launch.outputs[rank] != nullptr) {
      accesses.push_back({sim::address_of(launch.outputs[rank]), bytes, true});
    }
    if (launch.scales_at[rank] != nullptr) {
      accesses.push_back({sim::address_of(launch.scales_at[rank]), width, false});
    }
  }
  return accesses;
}

class EmulatedGpu final : public sim::RuntimeCard<AlwaysOnCard> {
 public:
  void reduce(Queue queue, const kernels::Launch& launch) override {
    const AlwaysOnCard entry;
    Session& session = Caller::current().session();
    session.context().access(enter(session, stream_of(queue)), "reduce", accesses_of(launch));
    kernels::run_on_host(launch);
  }
};

}  // namespace

extern "C" sim::Card* manyrank_open_card(std::string& /*why*/) { return new EmulatedGpu; }

}  // namespace manyrank::cuda
