#include <algorithm>
#include <cstring>
#include <numeric>

#include "combine.h"
#include "data_mover.h"
#include "in_parallel.h"

namespace manyrank::fakecomm {
namespace {

// A piece is handed to every rank that gets it while it is still in the cache.
constexpr std::size_t kPieceBytes = 32 * kFusionPeriod;
// Outputs of more than this in all would only push each other out of it.
constexpr std::size_t kCacheBytes = std::size_t{32} << 20U;

class HostReduction {
 public:
  HostReduction(std::span<const Party> parties, const Plan& plan)
      : parties_(parties), plan_(plan), call_(*parties.front().call), width_(size_of(call_.type)) {}

  // Block `block` of all inputs, into the output of rank `to`, or of all. True if it has
  // overflowed.
  [[nodiscard]] bool reduce(int block, std::optional<int> to) const {
    const std::vector<kernels::Operand> inputs = operands(block);
    std::vector<std::byte*> outputs;
    outputs.reserve(to ? 1 : parties_.size());
    const int first = to.value_or(0);
    for (const Party& party : to ? parties_.subspan(first, 1) : parties_) {
      if (!party.is_absent) outputs.push_back(party.output(0).data());
    }
    if (outputs.empty()) return false;
    const std::vector<Segment> pieces = pieces_for(to);
    const std::size_t bytes = call_.count * width_;
    const bool is_large = bytes * outputs.size() > kCacheBytes;
    std::atomic<bool> overflowed = false;
    in_parallel(pieces.size(), bytes * (inputs.size() + outputs.size()), [&](std::size_t index) {
      const Segment& piece = pieces[index];
      const std::size_t offset = piece.begin * width_;
      const std::size_t size = (piece.end - piece.begin) * width_;
      alignas(64) std::array<std::byte, kPieceBytes> result;
      combine(plan_, piece, call_, inputs, result.data());
      if (has_overflowed(result.data(), inputs, piece)) overflowed = true;
      for (std::size_t rank = 0; rank < outputs.size(); ++rank) {
        if (is_large && outputs[rank] != inputs[first + rank].data) {
          kernels::copy_past_cache(outputs[rank] + offset, result.data(), size);
        } else {
          std::memcpy(outputs[rank] + offset, result.data(), size);
        }
      }
    });
    return overflowed;
  }

 private:
  [[nodiscard]] std::vector<Segment> pieces_for(std::optional<int> to) const {
    const std::uint64_t most = kPieceBytes / width_;
    std::vector<Segment> pieces;
    pieces.reserve(plan_.segments.size());
    for (const Segment& segment : plan_.segments) {
      const int last = to ? plan_.position_of(*to, segment.channel) : segment.last;
      for (std::uint64_t begin = segment.begin; begin < segment.end; begin += most) {
        pieces.push_back({begin, std::min(begin + most, segment.end), last, segment.channel});
      }
    }
    return pieces;
  }

  // The inputs are read again only if the result is not finite.
  [[nodiscard]] bool has_overflowed(const std::byte* result,
                                    std::span<const kernels::Operand> inputs,
                                    const Segment& piece) const {
    const std::uint64_t count = piece.end - piece.begin;
    if (call_.reduce_op == ReduceOp::max || call_.reduce_op == ReduceOp::min) return false;
    if (kernels::all_finite(call_.type, result, count)) return false;
    return std::ranges::all_of(inputs, [&](const kernels::Operand& input) {
      return kernels::all_finite(call_.type, input.data + piece.begin * width_, count);
    });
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

class HostMover final : public DataMover {
 public:
  void copy(std::span<const std::byte> from, std::byte* to) override {
    std::memmove(to, from.data(), from.size());
  }
  void poison(std::span<std::byte> bytes) override { std::ranges::fill(bytes, std::byte{0xFF}); }

  std::vector<int> reduce(std::span<const Party> parties, const Plan& plan) override {
    const HostReduction reduction(parties, plan);
    const Call& call = *parties.front().call;
    std::vector<int> overflowed;
    if (call.op == Op::all_reduce && reduction.reduce(0, std::nullopt)) {
      overflowed.resize(parties.size());
      std::iota(overflowed.begin(), overflowed.end(), 0);
    }
    if (call.op == Op::reduce && reduction.reduce(0, call.peer)) return {call.peer};
    for (int rank = 0; call.op == Op::reduce_scatter && rank < std::ssize(parties); ++rank) {
      if (reduction.reduce(rank, rank)) overflowed.push_back(rank);
    }
    return overflowed;
  }
};

}  // namespace

std::unique_ptr<DataMover> make_host_mover() { return std::make_unique<HostMover>(); }

}  // namespace manyrank::fakecomm
