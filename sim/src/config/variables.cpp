#include "manyrank/sim/variables.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "manyrank/sim/topology.h"

namespace manyrank::sim {

std::optional<std::string> Variables::text(const char* name) const {
  if (const auto option = options_.find(name); option != options_.end()) return option->second;
  const char* const value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<bool> Variables::flag(const char* name) const {
  const std::optional<std::string> value = text(name);
  return value ? std::optional(*value != "0") : std::nullopt;
}

std::string Variables::list(const char* name) const {
  std::string items = text(name).value_or("");
  const std::optional<std::string> inherited = Variables().text(name);
  return options_.contains(name) && inherited ? *inherited + ',' + items : items;
}

std::optional<double> Variables::seconds(const char* name) const {
  const std::optional<std::string> value = text(name);
  if (!value) return std::nullopt;
  const double number = parse_number<double>(*value).value_or(-1);
  if (std::isnan(number) || number < 0) refuse(name, "a number of seconds", *value);
  return std::isinf(number) ? 0 : number;  // as a timeout, 0 is never
}

std::optional<std::uint64_t> Variables::size(const char* name) const {
  const std::optional<std::string> value = text(name);
  try {
    return value ? std::optional(parse_size(*value)) : std::nullopt;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(fmt::format("{}: {}", source_of(name), error.what()));
  }
}

void Variables::refuse(const char* name, std::string_view expected, std::string_view value) const {
  throw std::invalid_argument(
      fmt::format("{} must be {}, not '{}'", source_of(name), expected, value));
}

// An option is named like its variable: `timeout` takes the place of MANYRANK_TIMEOUT.
std::string Variables::source_of(const char* name) const {
  std::string text = name;
  if (!options_.contains(text)) return text;
  text.erase(0, text.find('_') + 1);
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return fmt::format("the option '{}'", text);
}

std::vector<std::string_view> split_list(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find(separator, begin), text.size());
    if (end > begin) parts.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

std::size_t index_among(std::string_view word, std::span<const std::string_view> names,
                        std::string_view variable) {
  const auto same = [](unsigned char a, unsigned char b) { return tolower(a) == tolower(b); };
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (std::ranges::equal(word, names[index], same)) return index;
  }
  throw std::invalid_argument(
      fmt::format("{}: '{}' is none of {}", variable, word, fmt::join(names, ", ")));
}

}  // namespace manyrank::sim
