#include "on_card.h"

#include "manyrank/fakecomm/network.h"
#include "manyrank/sim/local_job.h"

namespace manyrank::cuda {
namespace {

// Never destroyed: a program's static destructors still free device memory.
dropin::Session& card_session() {
  static auto* const job = new sim::LocalJob({}, fakecomm::make_network(), 0);
  static auto* const session = new dropin::Session(job->join(0), {}, 0);
  return *session;
}

}  // namespace

OnCard::OnCard(bool on) {
  if (!on) return;
  if (!sim::Card::is_played()) {
    throw dropin::NoDevices("a program on the GPU needs the real CUDA runtime, not manyrank's");
  }
  dropin::Caller& rank = dropin::Caller::current();
  if (rank.rank_session == &card_session()) return;
  auto& own = rank.parts.get<dropin::Caller>();
  own.rank_session = &card_session();
  own.return_address = rank.return_address;
  outer_ = dropin::Caller::exchange(&own);
}

OnCard::~OnCard() {
  if (outer_ != nullptr) dropin::Caller::exchange(outer_);
}

}  // namespace manyrank::cuda
