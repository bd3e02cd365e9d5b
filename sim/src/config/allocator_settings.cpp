#include <fmt/format.h>

#include <bit>
#include <stdexcept>

#include "manyrank/sim/allocation.h"
#include "manyrank/sim/variables.h"

namespace manyrank::sim {

void AllocatorSettings::change(std::string_view text) {
  std::string compact(text);
  std::erase(compact, ' ');
  for (const std::string_view setting : split_list(compact, ',')) {
    const std::string_view key = setting.substr(0, setting.find(':'));
    const std::string_view value = setting.substr(std::min(key.size() + 1, setting.size()));
    const std::optional<std::uint32_t> number = parse_number<std::uint32_t>(value);
    const auto require = [&](bool holds, std::string_view expected) {
      if (holds) return;
      throw std::invalid_argument(
          fmt::format("the allocator's setting {} must be {}, not '{}'", key, expected, value));
    };
    if (key == "expandable_segments") {
      require(value == "True" || value == "False", "True or False");
      expandable_segments = value == "True";
    } else if (key == "max_split_size_mb" || key == "max_non_split_rounding_mb") {
      require(number >= 20U, "a number from 20 on");
      (key == "max_split_size_mb" ? max_split_size : max_non_split_rounding) =
          std::uint64_t{number.value_or(0)} << 20U;
    } else if (key == "roundup_power2_divisions" && !value.starts_with('[')) {
      require(number && (*number == 0 || std::has_single_bit(*number)), "a power of two");
      roundup_power2_divisions = number.value_or(0);
    }
  }
}

AllocatorSettings AllocatorSettings::from_environment() {
  const Variables variables;
  AllocatorSettings settings;
  settings.change(variables.text("PYTORCH_CUDA_ALLOC_CONF")
                      .value_or(variables.text("PYTORCH_ALLOC_CONF").value_or("")));
  return settings;
}

}  // namespace manyrank::sim
