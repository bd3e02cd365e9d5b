#include "manyrank/sim/visible_devices.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>

namespace manyrank::sim {
namespace {

// By its number, or by a start of its UUID that no other shares. Otherwise -1.
int device_named(std::string_view entry, int count) {
  entry.remove_prefix(std::min(entry.find_first_not_of(" \t+"), entry.size()));
  int found = -1;
  if (!entry.starts_with("GPU-")) {
    std::from_chars(std::to_address(entry.begin()), std::to_address(entry.end()), found);
    return found < count ? found : -1;
  }
  for (int device = 0; device < count; ++device) {
    if (!fmt::format("GPU-00000000-0000-0000-0000-{:012x}", device + 1).starts_with(entry))
      continue;
    if (found >= 0) return -1;
    found = device;
  }
  return found;
}

}  // namespace

std::vector<int> visible_devices(std::string_view list, int count) {
  std::vector<int> devices;
  for (std::size_t begin = 0; begin < list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    const int device = device_named(list.substr(begin, end - begin), count);
    if (device < 0) break;
    if (std::ranges::count(devices, device) != 0) return {};
    devices.push_back(device);
    begin = end + 1;
  }
  return devices;
}

std::vector<int> visible_devices(int count) {
  if (const char* const list = std::getenv("CUDA_VISIBLE_DEVICES"))
    return visible_devices(list, count);
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace manyrank::sim
