#pragma once

#include <functional>
#include <string>
#include <vector>

#include "manyrank/parallel/group.h"

namespace manyrank::parallel {

// A rank's way into its job, whatever the communicator.
struct World {
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  // Makes a backend of these ranks, which include this one. Only they call it.
  std::function<BackendPtr(const std::vector<int>& ranks)> new_group;
};

struct Dimension {
  static constexpr int kRest = -1;  // as many as the other dimensions leave

  std::string name;
  int size = 1;
};

// The ranks as a grid, in row-major order: neighbours differ in the last dimension, so put tensor
// parallelism there. Each line of the grid is a group.
class Mesh {
 public:
  // Throws std::invalid_argument, naming the dimension, before it makes any group.
  Mesh(const World& world, std::vector<Dimension> dimensions);

  // The dimensions with kRest filled in. Throws likewise.
  static std::vector<Dimension> checked(std::vector<Dimension> dimensions, int ranks);

  // The ranks that differ from this one in that dimension only.
  [[nodiscard]] const Group& operator[](std::string_view name) const;

 private:
  std::vector<Dimension> dimensions_;
  std::vector<Group> groups_;
};

}  // namespace manyrank::parallel
