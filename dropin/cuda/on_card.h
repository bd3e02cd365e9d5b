#pragma once

#include "manyrank/dropin/session.h"

namespace manyrank::cuda {

// In a job on the GPU, this library is called where the real runtime would be, and then plays one
// card that knows nothing of ranks. While this lives, the current Caller is one of that card.
class OnCard {
 public:
  explicit OnCard(bool on = dropin::Caller::current().is_on_gpu());
  OnCard(const OnCard&) = delete;
  OnCard& operator=(const OnCard&) = delete;
  ~OnCard();

 private:
  dropin::Caller* outer_ = nullptr;
};

}  // namespace manyrank::cuda
