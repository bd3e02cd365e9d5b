#include "replicas.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "manyrank/sim/explanation.h"
#include "whole.h"

namespace manyrank::parity {
namespace {

// An element whose copies differ.
struct Spot {
  int term = 0;
  std::int64_t offset = 0;
};

kernels::ElementBits bits_of(const Piece& piece, std::size_t index) {
  const std::size_t width = size_of(piece.entry.type);
  kernels::ElementBits bits = 0;
  std::memcpy(&bits, &piece.values[index * width], width);
  return bits;
}

bool is_copy_of_earlier(const Placement& placement, std::size_t piece) {
  for (std::size_t earlier = 0; earlier < piece; ++earlier) {
    if (placement.layout(earlier) == placement.layout(piece) &&
        placement.pieces()[earlier].values == placement.pieces()[piece].values) {
      return true;
    }
  }
  return false;
}

std::optional<Spot> find_spot(const Placement& placement) {
  if (!placement.obstacle().empty()) return std::nullopt;
  std::vector<std::size_t> distinct;
  for (std::size_t piece = 0; piece < placement.pieces().size(); ++piece) {
    if (!is_copy_of_earlier(placement, piece)) distinct.push_back(piece);
  }
  if (distinct.size() == 1) return std::nullopt;
  for (int term = 0; term < placement.layout(0).term.count; ++term) {
    std::vector<std::optional<kernels::ElementBits>> seen(count_of(placement.shape()));
    for (const std::size_t piece : distinct) {
      if (placement.layout(piece).term.index != term) continue;
      const auto offsets = placement.offsets(piece);
      for (std::size_t i = 0; i < offsets.size(); ++i) {
        if (offsets[i] == Placement::kPadding) continue;
        const kernels::ElementBits bits = bits_of(placement.pieces()[piece], i);
        if (std::exchange(seen[offsets[i]], bits).value_or(bits) != bits) {
          return Spot{term, offsets[i]};
        }
      }
    }
  }
  return std::nullopt;
}

std::string_view advice_for(const Key& key, std::int64_t step) {
  switch (key.phase) {
    case Phase::recorded:
      return "Reduce it first, or tell manyrank.record how the ranks' values combine: "
             "reduce=\"mean\", or dim=0.";
    case Phase::gradient:
      return "Reduce every gradient before the step. DDP does not if forward bypasses its wrapper, "
             "or leaves a parameter unused without find_unused_parameters=True.";
    case Phase::after:
      return "The gradients agree, so give every replica the same optimizer settings and state.";
    case Phase::before:
      break;
  }
  return step == 0 ? "Seed all ranks alike, or broadcast the parameters. If these are shards or "
                     "different tensors, say so with manyrank.record."
                   : "Look at what changes the parameter between two steps, on some ranks only.";
}

sim::Finding describe(const Placement& placement, Spot spot, std::int64_t step) {
  std::vector<std::pair<const Piece*, kernels::ElementBits>> copies;
  std::map<kernels::ElementBits, int> votes;
  for (std::size_t piece = 0; piece < placement.pieces().size(); ++piece) {
    const auto offsets = placement.offsets(piece);
    const auto found = std::ranges::find(offsets, spot.offset);
    if (found == offsets.end() || placement.layout(piece).term.index != spot.term) continue;
    const Piece& holder = placement.pieces()[piece];
    ++votes[copies.emplace_back(&holder, bits_of(holder, found - offsets.begin())).second];
  }
  const Entry& entry = placement.pieces().front().entry;
  sim::Explanation explanation;
  for (const auto& [piece, bits] : copies) {
    const double value = kernels::from_element(entry.type, bits);
    explanation.add(piece->rank, piece->entry.site,
                    entry.type == DataType::float64 ? fmt::format("has {}", value)
                                                    : fmt::format("has {:.9g}", value),
                    votes.size() == 2 && copies.size() > 2 && votes[bits] == 1);
  }
  return explanation.finish(
      sim::FindingKind::replica_divergence,
      fmt::format("{} differs between ranks {}, first at {}", name_tensor(entry.key),
                  name_step(entry.key, step), name_offset(spot.offset, placement.shape())),
      advice_for(entry.key, step));
}

}  // namespace

bool replicas_agree(const std::vector<Piece>& pieces) { return !find_spot(Placement(pieces)); }

std::optional<Divergence> find_divergence(const Recording& run,
                                          const std::function<bool(const Key&)>& wanted) {
  std::optional<Divergence> first;
  for (const Key& key : run.keys()) {
    if (!wanted(key)) continue;
    for (std::int64_t step = 0; step < run.steps(key); ++step) {
      const std::vector<Piece> pieces = run.pieces(key, step);
      const std::int64_t round = pieces.front().round;
      if (first && std::pair(round, key.phase) >= std::pair(first->round, first->key.phase)) break;
      const Placement placement(pieces);
      if (const auto spot = find_spot(placement)) {
        first = {key, step, round, describe(placement, *spot, step)};
      }
    }
  }
  return first;
}

}  // namespace manyrank::parity
