#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "manyrank/fakecomm/host_calls.h"

namespace manyrank::pytorch {

// A real Gloo backend whose calls the engine compares, and whose waits it sees. All members of the
// group must use one.
c10::intrusive_ptr<c10d::Backend> check_gloo(c10::intrusive_ptr<c10d::Backend> gloo,
                                             fakecomm::GlooGroup group);

// The real backend inside one that check_gloo() has made. Null for any other.
c10::intrusive_ptr<c10d::Backend> gloo_inside(const c10::intrusive_ptr<c10d::Backend>& backend);

// The group of these ranks, as the `number`-th split of them makes it.
fakecomm::GlooGroup part_of(const fakecomm::GlooGroup& parent, const std::vector<int>& ranks,
                            int number, int own_rank);

}  // namespace manyrank::pytorch
