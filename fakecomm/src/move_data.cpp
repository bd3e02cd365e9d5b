#include "move_data.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "combine.h"
#include "manyrank/fakecomm/plan.h"
#include "manyrank/kernels/reduce.h"

namespace manyrank::fakecomm {
namespace {

// A piece of an all-reduce is handed to every rank while it is still in the cache.
constexpr std::size_t kPieceBytes = std::size_t{64} << 10U;

class Mover {
 public:
  Mover(const sim::Engine& engine, std::span<const Party> parties)
      : engine_(engine),
        parties_(parties),
        first_(*parties.front().call),
        size_(static_cast<int>(parties.size())),
        width_(size_of(first_.type)) {}

  // From block `in_block` of one rank's input to block `out_block` of another's output.
  void copy(int from, int in_block, int to, int out_block) const {
    const std::span<std::byte> source = input(from, in_block);
    const std::span<std::byte> target = output(to, out_block);
    if (!source.empty() && source.data() != target.data()) {
      std::memmove(target.data(), source.data(), source.size());
    }
  }

  void poison_outputs() const {
    for (int rank = 0; rank < size_; ++rank) {
      for (int block = 0; block < size_; ++block)
        std::ranges::fill(output(rank, block), std::byte{0xFF});
    }
  }

  // Block `in_block` of all inputs, into the output of rank `to`.
  // True if it has overflowed.
  [[nodiscard]] bool reduce_to(const Plan& plan, int to, int in_block) const {
    const std::vector<kernels::Operand> inputs = operands(in_block);
    const bool watched = can_overflow() && is_finite(inputs[to].data, 0, first_.count);
    for (Segment segment : plan.segments) {
      segment.last = plan.position_of(to, segment.channel);
      combine(plan, segment, first_, inputs, output(to, 0).data());
    }
    return watched && has_overflowed(output(to, 0).data(), inputs, to, 0, first_.count);
  }

  [[nodiscard]] bool all_reduce(const Plan& plan) const {
    bool overflowed = false;
    const std::vector<kernels::Operand> inputs = operands(0);
    std::vector<std::byte*> outputs;
    outputs.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) outputs.push_back(output(rank, 0).data());
    const std::uint64_t piece = kPieceBytes / width_;
    for (const Segment& segment : plan.segments) {
      for (std::uint64_t begin = segment.begin; begin < segment.end; begin += piece) {
        const std::uint64_t end = std::min(begin + piece, segment.end);
        const bool watched = can_overflow() && is_finite(inputs[0].data, begin, end);
        combine(plan, {begin, end, segment.last, segment.channel}, first_, inputs, outputs[0]);
        overflowed |= watched && has_overflowed(outputs[0], inputs, 0, begin, end);
        for (int rank = 1; rank < size_; ++rank) {
          std::memcpy(outputs[rank] + begin * width_, outputs[0] + begin * width_,
                      (end - begin) * width_);
        }
      }
    }
    return overflowed;
  }

 private:
  [[nodiscard]] bool can_overflow() const {
    return is_floating(first_.type) && first_.reduce_op != ReduceOp::max &&
           first_.reduce_op != ReduceOp::min;
  }
  [[nodiscard]] bool is_finite(const std::byte* data, std::uint64_t begin,
                               std::uint64_t end) const {
    return kernels::all_finite(first_.type, data + begin * width_, end - begin);
  }
  // The result may have replaced the input of `owner`, which the caller has therefore looked at
  // before. The others are read again only if the result is not finite.
  [[nodiscard]] bool has_overflowed(const std::byte* result,
                                    std::span<const kernels::Operand> inputs, int owner,
                                    std::uint64_t begin, std::uint64_t end) const {
    if (is_finite(result, begin, end)) return false;
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != owner && !is_finite(inputs[rank].data, begin, end)) return false;
    }
    return true;
  }

  [[nodiscard]] std::span<std::byte> bytes(int rank, const Buffer& buffer) const {
    if (buffer.count == 0) return {};
    const std::size_t size = buffer.count * width_;
    return {engine_.resolve(parties_[rank].context, buffer.address, size), size};
  }
  [[nodiscard]] std::span<std::byte> input(int rank, int block) const {
    const Call& call = *parties_[rank].call;
    return bytes(rank, call.block(call.in, block));
  }
  [[nodiscard]] std::span<std::byte> output(int rank, int block) const {
    const Call& call = *parties_[rank].call;
    return bytes(rank, call.block(call.out, block));
  }

  [[nodiscard]] std::vector<kernels::Operand> operands(int block) const {
    std::vector<kernels::Operand> all;
    for (int rank = 0; rank < size_; ++rank) {
      const Party& party = parties_[rank];
      kernels::ElementBits scale = party.call->scale;
      if (party.call->scale_at != sim::Address{}) {
        scale = 0;
        std::memcpy(&scale, engine_.resolve(party.context, party.call->scale_at, width_), width_);
      }
      all.push_back({input(rank, block).data(), scale});
    }
    return all;
  }

  const sim::Engine& engine_;
  std::span<const Party> parties_;
  const Call& first_;
  int size_;
  std::size_t width_;
};

}  // namespace

std::vector<int> move_collective(const sim::Engine& engine, std::span<const Party> parties,
                                 const Profile& profile, std::uint64_t sequence) {
  const Mover mover(engine, parties);
  const Op op = parties.front().call->op;
  const int root = parties.front().call->peer;
  const auto size = static_cast<int>(parties.size());
  if (std::ranges::any_of(parties, [](const Party& party) { return party.call->undefined; })) {
    mover.poison_outputs();
    return {};
  }
  Plan plan;
  if (reduces(op)) {
    std::vector<int> nodes(size);
    std::ranges::transform(parties, nodes.begin(), &Party::node);
    plan = make_plan(profile, *parties.front().call, nodes, sequence);
  }
  std::vector<int> overflowed;
  if (op == Op::all_reduce && mover.all_reduce(plan)) {
    overflowed.resize(size);
    std::iota(overflowed.begin(), overflowed.end(), 0);
  }
  if (op == Op::reduce && mover.reduce_to(plan, root, 0)) return {root};
  for (int rank = 0; rank < size; ++rank) {
    switch (op) {
      case Op::reduce_scatter:
        if (mover.reduce_to(plan, rank, rank)) overflowed.push_back(rank);
        break;
      case Op::broadcast:
        mover.copy(root, 0, rank, 0);
        break;
      case Op::gather:
        mover.copy(rank, 0, root, rank);
        break;
      case Op::scatter:
        mover.copy(root, rank, rank, 0);
        break;
      case Op::all_gather:
      case Op::all_to_all:
        for (int from = 0; from < size; ++from) {
          mover.copy(from, op == Op::all_to_all ? rank : 0, rank, from);
        }
        break;
      default:
        return overflowed;
    }
  }
  return overflowed;
}

void move_pair(const sim::Engine& engine, Party sender, Party receiver) {
  const std::array<Party, 2> parties{sender, receiver};
  Mover(engine, parties).copy(0, 0, 1, 0);
}

}  // namespace manyrank::fakecomm
