#pragma once

// From the ranks' pieces to one tensor.

#include <string>
#include <vector>

#include "recording.h"

namespace manyrank::parity {

using Values = std::vector<double>;

// Where the elements of some pieces lie in their whole.
class Placement {
 public:
  static constexpr std::int64_t kPadding = -1;

  // The pieces must outlive this. As their layouts say, unless they are anonymous shards of a
  // tensor of the `expected` shape.
  explicit Placement(const std::vector<Piece>& pieces, const Shape* expected = nullptr);
  // End to end in rank order, with no replicas.
  static Placement stacked(const std::vector<Piece>& pieces);

  [[nodiscard]] const std::vector<Piece>& pieces() const { return *pieces_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Layout& layout(std::size_t piece) const { return layouts_.at(piece); }
  // Why the pieces make no whole, if they do not.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  // The row-major offset in the whole of each element of a piece, or kPadding.
  [[nodiscard]] std::vector<std::int64_t> offsets(std::size_t piece) const;

 private:
  Placement() = default;
  void lay_end_to_end(Shape shape);
  void join_parts();

  const std::vector<Piece>* pieces_ = nullptr;
  Shape shape_;
  std::vector<Layout> layouts_;
  std::string obstacle_;
};

struct Whole {
  Shape shape;
  DataType type{};
  Values values;         // of the first rank that holds each element
  std::string obstacle;  // if not empty, there are no values
};

Whole assemble(const Placement& placement);
// The tensor of a step, or an obstacle.
Whole assemble(const Recording& recording, const Key& key, std::int64_t step, bool stacked,
               const Shape* expected = nullptr);

Values values_of(const Piece& piece);
std::int64_t count_of(const Shape& shape);
// "[16, 64]"
std::string name_shape(const Shape& shape);
// "offset 35 (index [2, 3])"
std::string name_offset(std::int64_t offset, const Shape& shape);
// "the gradient of layers.0.weight"
std::string name_tensor(const Key& key);
// "at step 1" or "after step 1", counting from one.
std::string name_step(const Key& key, std::int64_t step);

}  // namespace manyrank::parity
