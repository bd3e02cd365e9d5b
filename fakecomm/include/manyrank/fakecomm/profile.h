#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "manyrank/fakecomm/call.h"

namespace manyrank::fakecomm {

// The profile asks for an order that NCCL would refuse, or that cannot be reproduced.
class UnsupportedOrder : public std::logic_error {
  using std::logic_error::logic_error;
};

enum class Order : std::uint8_t {
  nccl,      // as in the log `like`, or else the first algorithm that `algorithms` allows
  exact,     // the true result, rounded once
  shuffled,  // a ring in another order for each call, drawn from `seed`
};

// From `nvls` on, NCCL's source does not settle the order, so the true result is rounded once.
enum class Algorithm : std::uint8_t {
  ring,
  tree,
  pat,
  nvls,
  nvls_tree,
  collnet_direct,
  collnet_chain,
  symmetric,  // the kernels for symmetric windows, which only a log can name
};
enum class Protocol : std::uint8_t { simple, ll, ll128 };

// Everything that decides the bits of a reduction (see docs/numerics.md), and where NCCL holds the
// CPU.
struct Profile {
  static constexpr int kMaxChannels = 64;

  Order order = Order::nccl;
  std::uint64_t seed = 0;
  std::string algorithms;  // written like NCCL_ALGO
  std::string protocols;   // written like NCCL_PROTO
  int channels = 1;
  std::array<std::uint64_t, 3> buffer_bytes{4194304, 524288, 4915200};  // by Protocol
  // Ranks in sending order, for each channel in turn. Communicators of other sizes use 0, 1, ...
  std::vector<std::vector<int>> rings;
  int version = 22809;    // as NCCL_VERSION_CODE
  int architecture = 90;  // the compute capability, as in sm_90
  // False if rings and trees are connected when a communicator is created, as with
  // NCCL_RUNTIME_CONNECT=0. Sends and receives always connect at their first use.
  bool connects_at_first_use = true;
  bool uses_pxn = true;  // false as with NCCL_PXN_DISABLE=1
  // By Protocol. Fewer threads spread a call over more channels.
  std::array<int, 3> threads{512, 512, 640};
  // The log of a real job, as read_nccl_log() takes it. It replaces `algorithms`, `protocols`,
  // `channels`, `rings` and `threads`; see docs/like.md.
  std::string like;

  // Reads NCCL's variables and manyrank's. Throws std::invalid_argument, naming the variable.
  static Profile from_environment();

  // Throws std::invalid_argument for a value that makes no sense.
  void check() const;
  // Throws UnsupportedOrder, or std::invalid_argument if the architecture lacks the type.
  void check(const Call& call) const;

  // These throw UnsupportedOrder too.
  [[nodiscard]] Algorithm algorithm_for(Op op) const;
  // The same, without the algorithms that NCCL lacks for this call or for this many nodes.
  [[nodiscard]] Algorithm algorithm_for(const Call& call, int ranks, int nodes) const;
  [[nodiscard]] Protocol protocol_for(Op op) const;
  [[nodiscard]] bool has_only_the_ring(Op op) const;

  bool operator==(const Profile&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.order, self.seed, self.algorithms, self.protocols, self.channels,
                    self.buffer_bytes, self.rings, self.version, self.architecture,
                    self.connects_at_first_use, self.uses_pxn, self.threads, self.like);
  }
};

}  // namespace manyrank::fakecomm
