#pragma once

#include <vector>

#include "clique.h"

namespace manyrank::fakecomm {

// A communicator that a split makes.
struct Child {
  Clique clique;
  std::vector<int> parent_ranks;  // of its members
};

// Every member of the parent that runs must have posted its split.
std::vector<Child> children_of(const Clique& parent);

}  // namespace manyrank::fakecomm
