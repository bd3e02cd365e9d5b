#include "whole.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace manyrank::parity {
namespace {

std::int64_t total_of(const std::vector<Piece>& pieces) {
  std::int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.count();
  return total;
}

Shape without(Shape shape, int dim) {
  if (dim >= 0 && dim < std::ssize(shape)) shape[dim] = 0;
  return shape;
}

std::string disagreement(const std::vector<Piece>& pieces) {
  if (pieces.empty()) return "no rank has it";
  const Entry& first = pieces.front().entry;
  const Layout& model = first.layout;
  for (const Piece& piece : pieces) {
    const Layout& layout = piece.entry.layout;
    const auto differ = [&](std::string_view one, std::string_view other) {
      return fmt::format("rank {} has it as {} and rank {} as {}", pieces.front().rank, one,
                         piece.rank, other);
    };
    if (!piece.entry.obstacle.empty()) return piece.entry.obstacle;
    if (piece.entry.type != first.type)
      return differ(name_of(first.type), name_of(piece.entry.type));
    if (layout.part.dim != model.part.dim || layout.part.count != model.part.count ||
        layout.term.count != model.term.count) {
      return differ("split in one way", "split in another");
    }
    if (without(layout.shape, model.part.dim) != without(model.shape, model.part.dim)) {
      return differ(name_shape(model.shape), name_shape(layout.shape));
    }
  }
  return "";
}

}  // namespace

Placement::Placement(const std::vector<Piece>& pieces, const Shape* expected) : pieces_(&pieces) {
  if (expected != nullptr && !pieces.empty() && pieces.front().entry.role == Role::anonymous &&
      pieces.front().count() < count_of(*expected) && total_of(pieces) >= count_of(*expected) &&
      pieces.front().entry.layout == Layout{pieces.front().entry.layout.shape}) {
    lay_end_to_end(*expected);
    return;
  }
  obstacle_ = disagreement(pieces);
  if (!obstacle_.empty()) return;
  for (const Piece& piece : pieces) layouts_.push_back(piece.entry.layout);
  shape_ = layouts_.front().shape;
  if (layouts_.front().part.dim >= 0) join_parts();
}

Placement Placement::stacked(const std::vector<Piece>& pieces) {
  Placement placement;
  placement.pieces_ = &pieces;
  if (pieces.empty()) placement.obstacle_ = disagreement(pieces);
  placement.lay_end_to_end({total_of(pieces)});
  return placement;
}

void Placement::lay_end_to_end(Shape shape) {
  shape_ = std::move(shape);
  std::int64_t first = 0;
  for (const Piece& piece : pieces()) {
    layouts_.push_back({.shape = shape_, .first = first});
    first += piece.count();
  }
}

void Placement::join_parts() {
  const Layout::Part whole = layouts_.front().part;
  Shape ends(whole.count + 1, -1);
  for (const Layout& layout : layouts_) {
    std::int64_t& size = ends.at(layout.part.index + 1);
    if (size >= 0 && size != layout.shape.at(whole.dim)) {
      obstacle_ = fmt::format("the ranks that hold its part {} differ in size", layout.part.index);
    }
    size = layout.shape.at(whole.dim);
  }
  ends.front() = 0;
  if (const auto gap = std::ranges::find(ends, -1); gap != ends.end()) {
    obstacle_ = fmt::format("no rank holds its part {} of {}", gap - ends.begin() - 1, whole.count);
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  shape_[whole.dim] = whole.length < 0 ? ends.back() : whole.length;
  for (Layout& layout : layouts_) {
    layout.spans.clear();
    for (const std::int64_t size : layout.shape) layout.spans.push_back({{0, size}});
    layout.spans[whole.dim].front().begin = ends[layout.part.index];
  }
}

std::vector<std::int64_t> Placement::offsets(std::size_t piece) const {
  const Layout& place = layout(piece);
  std::vector<std::int64_t> offsets(pieces()[piece].count(), kPadding);
  if (place.spans.empty()) {
    const std::int64_t room = std::max<std::int64_t>(count_of(shape_) - place.first, 0);
    std::iota(offsets.begin(), offsets.begin() + std::min(room, std::ssize(offsets)), place.first);
    return offsets;
  }
  std::vector<std::int64_t> box{0};
  for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
    const std::vector<std::int64_t> outer = std::exchange(box, {});
    for (const std::int64_t row : outer) {
      for (const auto [begin, size] : place.spans.at(dim)) {
        for (std::int64_t index = begin; index < begin + size; ++index) {
          const bool inside = row != kPadding && index >= 0 && index < shape_[dim];
          box.push_back(inside ? row * shape_[dim] + index : kPadding);
        }
      }
    }
  }
  for (std::int64_t i = 0; i < std::ssize(offsets) && place.first + i < std::ssize(box); ++i) {
    offsets[i] = box.at(place.first + i);
  }
  return offsets;
}

Whole assemble(const Placement& placement) {
  if (!placement.obstacle().empty()) return {.obstacle = placement.obstacle()};
  const std::vector<Piece>& pieces = placement.pieces();
  const std::int64_t count = count_of(placement.shape());
  const Layout::Term terms = placement.layout(0).term;
  Whole whole{placement.shape(), pieces.front().entry.type, Values(count)};
  for (int term = 0; term < terms.count; ++term) {
    std::vector<bool> filled(count);
    std::int64_t missing = count;
    for (std::size_t piece = 0; piece < pieces.size() && missing != 0; ++piece) {
      if (placement.layout(piece).term.index != term) continue;
      const Values values = values_of(pieces[piece]);
      const auto offsets = placement.offsets(piece);
      for (std::size_t i = 0; i < offsets.size(); ++i) {
        if (offsets[i] == Placement::kPadding || filled[offsets[i]]) continue;
        filled[offsets[i]] = true;
        whole.values[offsets[i]] += terms.mean ? values[i] / terms.count : values[i];
        --missing;
      }
    }
    if (missing == 0) continue;
    return {.obstacle = fmt::format("no rank holds {} of its {} elements", missing, count)};
  }
  return whole;
}

Whole assemble(const Recording& recording, const Key& key, std::int64_t step, bool stacked,
               const Shape* expected) {
  const std::vector<Piece> pieces = recording.pieces(key, step);
  return assemble(stacked ? Placement::stacked(pieces) : Placement(pieces, expected));
}

Values values_of(const Piece& piece) {
  const std::size_t width = size_of(piece.entry.type);
  Values values(piece.count());
  for (std::size_t i = 0; i < values.size(); ++i) {
    kernels::ElementBits bits = 0;
    std::memcpy(&bits, &piece.values[i * width], width);
    values[i] = kernels::from_element(piece.entry.type, bits);
  }
  return values;
}

std::int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::string name_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string name_offset(std::int64_t offset, const Shape& shape) {
  std::string flat = fmt::format("offset {}", offset);
  if (shape.size() < 2) return flat;
  Shape index(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0; offset /= shape[dim]) {
    index[dim] = offset % shape[dim];
  }
  return fmt::format("{} (index {})", flat, name_shape(index));
}

std::string name_tensor(const Key& key) {
  std::string name =
      key.model == 0 ? key.name : fmt::format("{} of model {}", key.name, key.model + 1);
  if (key.phase == Phase::recorded) return name;
  return (key.phase == Phase::gradient ? "the gradient of " : "the parameter ") + name;
}

std::string name_step(const Key& key, std::int64_t step) {
  constexpr std::array kWords{"before step", "in its record", "at step", "after step"};
  return fmt::format("{} {}", kWords.at(static_cast<std::size_t>(key.phase)), step + 1);
}

}  // namespace manyrank::parity
