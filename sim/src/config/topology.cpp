#include "manyrank/sim/topology.h"

#include <fmt/format.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <memory>
#include <stdexcept>

namespace manyrank::sim {

Topology Topology::for_ranks(int ranks, int nodes) {
  if (ranks < 1) throw std::invalid_argument(fmt::format("need at least 1 rank, not {}", ranks));
  if (nodes < 1) throw std::invalid_argument(fmt::format("need at least 1 node, not {}", nodes));
  if (ranks % nodes != 0) {
    throw std::invalid_argument(
        fmt::format("{} ranks do not divide evenly into {} nodes", ranks, nodes));
  }
  if (ranks / nodes > kMaxDevicesPerNode) {
    throw std::invalid_argument(
        fmt::format("a node holds at most {} devices, not {}", kMaxDevicesPerNode, ranks / nodes));
  }
  return {.nodes = nodes, .devices_per_node = ranks / nodes};
}

std::uint64_t parse_size(std::string_view text) {
  const auto refuse = [&](std::string_view why) {
    return std::invalid_argument(fmt::format("'{}' {}", text, why));
  };
  constexpr std::string_view kNoSize = "is not a size; write it like 2GiB, 2GB or 512m";

  double number = 0;
  const char* const end = std::to_address(text.end());
  const auto parsed =
      std::from_chars(std::to_address(text.begin()), end, number, std::chars_format::fixed);
  if (parsed.ec != std::errc() || !std::isfinite(number)) throw refuse(kNoSize);

  std::string unit;
  for (const char c : std::string_view(parsed.ptr, end)) {
    if (c != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  if (!unit.empty() && unit != "b") {
    const std::size_t prefix = std::string_view("kmgt").find(unit[0]);
    const std::string rest = unit.substr(1);
    if (prefix == std::string_view::npos ||
        !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
      throw refuse(kNoSize);
    }
    number *= std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
  }
  if (number < 1) throw refuse("is less than one byte");
  if (number > 0x1p40) throw refuse("is more than the limit of 1 TiB");
  return static_cast<std::uint64_t>(number);
}

std::string format_size(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.2f} {}", value, kUnits.at(unit));
}

}  // namespace manyrank::sim
