#include "manyrank/parallel/mesh.h"

#include <algorithm>

#include "require.h"

namespace manyrank::parallel {

std::vector<Dimension> Mesh::checked(std::vector<Dimension> dimensions, int ranks) {
  require(ranks > 0, "a mesh needs at least one rank, not ", ranks);
  Dimension* rest = nullptr;
  int left = ranks;
  std::string shape;
  for (Dimension& dimension : dimensions) {
    const auto& [name, size] = dimension;
    require(!name.empty(), "a dimension of the mesh has no name");
    require(std::ranges::count(dimensions, name, &Dimension::name) == 1,
            "the mesh has two dimensions named '", name, "'");
    if (size == Dimension::kRest) {
      require(rest == nullptr, "dimension '", name, "' is the second that takes the rest");
      rest = &dimension;
      continue;
    }
    require(size > 0, "dimension '", name, "' has size ", size, ", but needs at least 1");
    require(left % size == 0, "dimension '", name, "' of size ", size, " does not divide the ",
            left, " ranks", shape.empty() ? "" : c10::str(" that ", shape, " leaves of ", ranks));
    left /= size;
    shape += c10::str(shape.empty() ? "" : " x ", name, "=", size);
  }
  if (rest != nullptr) rest->size = std::exchange(left, 1);
  require(left == 1, "the mesh ", shape, " holds ", ranks / left, " ranks, but the job has ",
          ranks);
  return dimensions;
}

Mesh::Mesh(const World& world, std::vector<Dimension> dimensions)
    : dimensions_(checked(std::move(dimensions), world.size)) {
  int stride = world.size;
  for (const Dimension& dimension : dimensions_) {
    stride /= dimension.size;
    const int first = world.rank - world.rank / stride % dimension.size * stride;
    std::vector<int> ranks(dimension.size);
    for (int index = 0; index < dimension.size; ++index) ranks[index] = first + index * stride;
    groups_.push_back(dimension.size == 1 ? Group() : Group(world.new_group(ranks)));
  }
}

const Group& Mesh::operator[](std::string_view name) const {
  const auto found = std::ranges::find(dimensions_, name, &Dimension::name);
  require(found != dimensions_.end(), "the mesh has no dimension '", name, "'");
  return groups_[found - dimensions_.begin()];
}

}  // namespace manyrank::parallel
