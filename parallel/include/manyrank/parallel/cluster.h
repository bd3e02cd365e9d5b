#pragma once

// Real communicators, for a process that torchrun, mpirun or srun has started.

#include "manyrank/parallel/mesh.h"

namespace manyrank::parallel {

// Both read the rank from the launcher's variables, and meet at MASTER_ADDR and MASTER_PORT. They
// throw std::invalid_argument if those are missing or make no sense.

// Tensors are on the CPU. GLOO_SOCKET_IFNAME chooses the network interface.
World join_gloo();
// Tensors are on the GPU of the local rank, which becomes the current one. Also throws if LibTorch
// has no NCCL.
World join_nccl();

}  // namespace manyrank::parallel
