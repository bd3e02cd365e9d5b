#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "manyrank/parallel/group.h"

namespace manyrank::parallel {

// Makes the GPU current. Throws std::invalid_argument if there is none, or no NCCL.
c10::Device select_gpu(int index);
BackendPtr make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                     c10::Device gpu);

}  // namespace manyrank::parallel
