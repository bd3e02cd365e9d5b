#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

namespace manyrank::sim {

// PyTorch keeps a device index in a signed byte.
inline constexpr int kMaxDevicesPerNode = 64;

// The simulated cluster: identical nodes of identical devices.
struct Topology {
  int nodes = 1;
  int devices_per_node = 1;
  std::uint64_t device_memory = std::uint64_t{80} << 30U;
  bool poison = true;  // whether fresh device memory is filled with 0xFF

  // One device for each of `ranks` ranks. Throws std::invalid_argument if they do not fit.
  static Topology for_ranks(int ranks, int nodes);

  [[nodiscard]] int devices() const { return nodes * devices_per_node; }
  static auto fields(auto& self) {
    return std::tie(self.nodes, self.devices_per_node, self.device_memory, self.poison);
  }
};

// Reads "2GiB", "2g" (both 2^31), "2GB" (2 * 10^9), "1.5 GiB" or a number of bytes. Throws
// std::invalid_argument for anything else.
std::uint64_t parse_size(std::string_view text);
std::string format_size(std::uint64_t bytes);

}  // namespace manyrank::sim
