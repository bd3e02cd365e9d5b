#pragma once

#include <algorithm>
#include <charconv>
#include <concepts>
#include <memory>
#include <string_view>

namespace manyrank::fakecomm {

// Reads a line from left to right. Spaces may come before each item.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  // An item is a literal that must come next, a number to read, or a string_view that takes a word.
  // Nothing is consumed unless all of them fit.
  template <typename... Items>
  bool read(Items&&... items) {
    const std::string_view before = rest_;
    if ((read_one(items) && ...)) return true;
    rest_ = before;
    return false;
  }

  // Goes on to just after the next such text.
  bool find(std::string_view text) {
    const std::size_t at = rest_.find(text);
    if (at != std::string_view::npos) rest_.remove_prefix(at + text.size());
    return at != std::string_view::npos;
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool read_one(const char* literal) {
    skip_spaces();
    if (!rest_.starts_with(literal)) return false;
    rest_.remove_prefix(std::string_view(literal).size());
    return true;
  }

  bool read_one(std::string_view& word) {
    skip_spaces();
    word = rest_.substr(0, rest_.find_first_of(" :"));
    rest_.remove_prefix(word.size());
    return !word.empty();
  }

  bool read_one(std::integral auto& number) {
    skip_spaces();
    const char* const begin = std::to_address(rest_.begin());
    const auto parsed = std::from_chars(begin, begin + rest_.size(), number);
    rest_.remove_prefix(parsed.ptr - begin);
    return parsed.ec == std::errc();
  }

  std::string_view rest_;
};

}  // namespace manyrank::fakecomm
