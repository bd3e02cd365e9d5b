#pragma once

#include <cstddef>

#include "manyrank/fakecomm/call.h"

namespace manyrank::fakecomm {

// One direction between a member and one of its peers. NCCL connects each at its first use.
struct Link {
  int peer = 0;
  bool sends = false;

  // Below twice the size of the communicator.
  [[nodiscard]] std::size_t index() const { return 2 * peer + (sends ? 1 : 0); }
};

// The other ops are made of sends and receives, and use the same links as those.
inline bool uses_ring_or_tree(Op op) { return op <= Op::all_gather || op == Op::barrier; }

// Calls `use` with each link that the call needs on the rank `rank` of `size`.
void for_each_link(const Call& call, int rank, int size, const auto& use) {
  const bool is_root = (call.op == Op::gather || call.op == Op::scatter) && call.peer == rank;
  if (call.op == Op::all_to_all || is_root) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      if (call.op != Op::gather) use(Link{peer, true});
      if (call.op != Op::scatter) use(Link{peer, false});
    }
  } else if (!uses_ring_or_tree(call.op) && call.peer != rank) {
    use(Link{call.peer, call.op == Op::send || call.op == Op::gather});
  }
}

}  // namespace manyrank::fakecomm
