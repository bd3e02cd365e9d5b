#pragma once

#include <string_view>
#include <vector>

namespace manyrank::sim {

// The devices, of a node's `count`, that this value of CUDA_VISIBLE_DEVICES shows, in their new
// order. As in CUDA, an entry that names none ends the list, and a repeated one empties it.
std::vector<int> visible_devices(std::string_view list, int count);
// By the variable itself.
std::vector<int> visible_devices(int count);

}  // namespace manyrank::sim
