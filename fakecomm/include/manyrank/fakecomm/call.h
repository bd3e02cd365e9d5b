#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "manyrank/kernels/types.h"
#include "manyrank/sim/ids.h"

namespace manyrank::fakecomm {

using kernels::DataType;
using kernels::ReduceOp;

enum class Op : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  barrier,
  split,
  send,
  recv,
};

std::string_view name_of(Op op);
inline bool reduces(Op op) { return op <= Op::reduce_scatter; }
inline bool is_p2p(Op op) { return op == Op::send || op == Op::recv; }
inline bool has_root(Op op) {
  return op == Op::reduce || op == Op::broadcast || op == Op::gather || op == Op::scatter;
}

// `count` elements of device memory.
struct Buffer {
  sim::Address address{};
  std::uint64_t count = 0;

  Buffer() = default;
  Buffer(const void* data, std::uint64_t elements)
      : address(sim::address_of(data)), count(elements) {}
};

// How a tensor keeps its elements in a buffer. Both parts are empty for row-major order.
struct Layout {
  std::string order;  // equal for blocks whose n-th elements lie at the same offset
  std::string name;   // for findings, such as "shape [3, 2] with strides [1, 3]"

  static auto fields(auto& self) { return std::tie(self.order, self.name); }
};

// One rank's part in a collective, a send or a receive.
//
// Where a side has one block for each rank (the input of reduce_scatter, scatter and all_to_all,
// the output of all_gather, gather and all_to_all), it is either one buffer of all blocks in rank
// order, or one buffer for each. Only all_to_all allows blocks of different counts.
// A side that this rank does not use, like a non-root's input to broadcast, is empty.
struct Call {
  Op op{};
  DataType type{};
  std::uint64_t count = 0;  // of one block
  std::vector<Buffer> in;
  std::vector<Buffer> out;
  int peer = 0;  // or root; a rank of the communicator

  ReduceOp reduce_op{};
  kernels::ElementBits scale = 0;  // for premul_sum
  sim::Address scale_at{};         // if not null, the scale is read from here when the call runs

  // NCCL ignores these two, so a send and a receive that differ in them are silently wrong.
  int tag = 0;
  std::string layout;  // the order of the dimensions in memory; empty for row-major

  // An all_to_all in place, which NCCL runs with an undefined result. All outputs are poisoned.
  bool undefined = false;

  std::string label;  // the caller's name for the call, if it is not the op's
  sim::SiteId site{};
  sim::LaneId communicator{};  // filled in by Group

  // One for all of a side's buffers, or one for each. None if they are row-major.
  std::vector<Layout> in_layouts;
  std::vector<Layout> out_layouts;

  std::string owner;  // the module for which a library makes the call, such as "DDP(Net)"

  // False in a dry run if the buffers are too large to have values. They are then not touched.
  bool has_values = true;

  // The block of `side` that belongs to `rank`.
  [[nodiscard]] Buffer block(const std::vector<Buffer>& side, int rank) const;

  static auto fields(auto& self) {
    return std::tie(self.op, self.type, self.count, self.in, self.out, self.peer, self.reduce_op,
                    self.scale, self.scale_at, self.tag, self.layout, self.undefined, self.label,
                    self.site, self.communicator, self.in_layouts, self.out_layouts, self.owner,
                    self.has_values);
  }
};

// How many blocks each side of a call has, on the rank `rank` of `size`: 0, 1 or `size`.
struct Shape {
  int in = 0;
  int out = 0;
};
Shape shape_of(const Call& call, int rank, int size);

}  // namespace manyrank::fakecomm
