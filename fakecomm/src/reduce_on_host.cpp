#include <algorithm>
#include <cstring>
#include <numeric>

#include "combine.h"
#include "reductions.h"

namespace manyrank::fakecomm {
namespace {

// A piece of an all-reduce is handed to every rank while it is still in the cache.
constexpr std::size_t kPieceBytes = std::size_t{64} << 10U;

class HostReduction {
 public:
  HostReduction(std::span<const Party> parties, const Plan& plan)
      : parties_(parties), plan_(plan), call_(*parties.front().call), width_(size_of(call_.type)) {}

  // Block `block` of all inputs, into the output of rank `to`. True if it has overflowed.
  [[nodiscard]] bool reduce_to(int to, int block) const {
    const std::vector<kernels::Operand> inputs = operands(block);
    std::byte* const output = parties_[to].output(0).data();
    const bool watched = can_overflow() && is_finite(inputs[to].data, 0, call_.count);
    for (Segment segment : plan_.segments) {
      segment.last = plan_.position_of(to, segment.channel);
      combine(plan_, segment, call_, inputs, output);
    }
    return watched && has_overflowed(output, inputs, to, 0, call_.count);
  }

  [[nodiscard]] bool all_reduce() const {
    bool overflowed = false;
    const std::vector<kernels::Operand> inputs = operands(0);
    std::vector<std::byte*> outputs;
    outputs.reserve(parties_.size());
    for (const Party& party : parties_) outputs.push_back(party.output(0).data());
    const std::uint64_t piece = kPieceBytes / width_;
    for (const Segment& segment : plan_.segments) {
      for (std::uint64_t begin = segment.begin; begin < segment.end; begin += piece) {
        const std::uint64_t end = std::min(begin + piece, segment.end);
        const bool watched = can_overflow() && is_finite(inputs[0].data, begin, end);
        combine(plan_, {begin, end, segment.last, segment.channel}, call_, inputs, outputs[0]);
        overflowed |= watched && has_overflowed(outputs[0], inputs, 0, begin, end);
        for (std::size_t rank = 1; rank < outputs.size(); ++rank) {
          std::memcpy(outputs[rank] + begin * width_, outputs[0] + begin * width_,
                      (end - begin) * width_);
        }
      }
    }
    return overflowed;
  }

 private:
  [[nodiscard]] bool can_overflow() const {
    return is_floating(call_.type) && call_.reduce_op != ReduceOp::max &&
           call_.reduce_op != ReduceOp::min;
  }
  [[nodiscard]] bool is_finite(const std::byte* data, std::uint64_t begin,
                               std::uint64_t end) const {
    return kernels::all_finite(call_.type, data + begin * width_, end - begin);
  }
  // The result may have replaced the input of `owner`, which the caller has therefore looked at
  // before. The others are read again only if the result is not finite.
  [[nodiscard]] bool has_overflowed(const std::byte* result,
                                    std::span<const kernels::Operand> inputs, int owner,
                                    std::uint64_t begin, std::uint64_t end) const {
    if (is_finite(result, begin, end)) return false;
    for (int rank = 0; rank < std::ssize(inputs); ++rank) {
      if (rank != owner && !is_finite(inputs[rank].data, begin, end)) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<kernels::Operand> operands(int block) const {
    std::vector<kernels::Operand> all;
    all.reserve(parties_.size());
    for (const Party& party : parties_) {
      kernels::ElementBits scale = party.call->scale;
      if (const std::byte* const at = party.scale_at()) {
        scale = 0;
        std::memcpy(&scale, at, width_);
      }
      all.push_back({party.input(block).data(), scale});
    }
    return all;
  }

  std::span<const Party> parties_;
  const Plan& plan_;
  const Call& call_;
  std::size_t width_;
};

}  // namespace

std::vector<int> reduce_on_host(std::span<const Party> parties, const Plan& plan) {
  const HostReduction reduction(parties, plan);
  const Call& call = *parties.front().call;
  std::vector<int> overflowed;
  if (call.op == Op::all_reduce && reduction.all_reduce()) {
    overflowed.resize(parties.size());
    std::iota(overflowed.begin(), overflowed.end(), 0);
  }
  if (call.op == Op::reduce && reduction.reduce_to(call.peer, 0)) return {call.peer};
  for (int rank = 0; call.op == Op::reduce_scatter && rank < std::ssize(parties); ++rank) {
    if (reduction.reduce_to(rank, rank)) overflowed.push_back(rank);
  }
  return overflowed;
}

}  // namespace manyrank::fakecomm
