#include "log/messages.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <string>

#include "manyrank/sim/variables.h"

namespace manyrank::fakecomm {
namespace {

constexpr std::string_view kInfoMark = "] NCCL INFO ";
// NCCL's lines have at most 1 KiB, so a longer one is mostly other output.
constexpr std::size_t kLongestLine = std::size_t{1} << 20U;

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }
bool is_in_host_name(unsigned char c) {
  return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
}

// Takes the longest such end off the text.
std::string_view take_last(std::string_view& text, bool (*belongs)(unsigned char)) {
  std::size_t begin = text.size();
  while (begin > 0 && belongs(text[begin - 1])) --begin;
  return std::exchange(text, text.substr(0, begin)).substr(begin);
}

// Takes a number, and the separator before it, off the end of the text.
std::optional<int> take_last_number(std::string_view& text, std::string_view separator) {
  const auto number = sim::parse_number<int>(take_last(text, is_digit));
  if (!number || !text.ends_with(separator)) return std::nullopt;
  text.remove_suffix(separator.size());
  return number;
}

// Takes what NCCL writes before kInfoMark off the end of the text.
std::optional<LogMessage> take_sender(std::string_view& text) {
  const auto device = take_last_number(text, "[");
  if (!device) return std::nullopt;
  LogMessage message{.device = *device};
  if (text.ends_with(' ')) text.remove_suffix(1);
  const auto thread = take_last_number(text, ":");
  if (const auto pid = take_last_number(text, ":"); pid && thread) {
    message = {take_last(text, is_in_host_name), *pid, *thread, *device};
  }
  return message;
}

// A line holds several messages if one process wrote into the middle of another's.
void split_line(std::string_view line, const std::function<void(const LogMessage&)>& use) {
  if (const std::size_t at = line.find("NCCL version "); at != std::string_view::npos) {
    use({.text = line.substr(at)});
  }
  for (std::size_t mark = line.find(kInfoMark); mark != std::string_view::npos;) {
    std::string_view before = line.substr(0, mark);
    std::optional<LogMessage> message = take_sender(before);
    line.remove_prefix(mark + kInfoMark.size());
    mark = line.find(kInfoMark);
    if (!message) continue;
    message->text = line.substr(0, mark);
    if (mark != std::string_view::npos) take_sender(message->text);
    use(*message);
  }
}

}  // namespace

void for_each_message(std::istream& file, const std::function<void(const LogMessage&)>& use) {
  std::string block(std::size_t{1} << 16U, '\0');
  std::string line;
  bool in_colour_code = false;
  while (file.read(block.data(), std::ssize(block)).gcount() > 0) {
    for (const char c : std::string_view(block).substr(0, file.gcount())) {
      if (c == '\n' || c == '\r' || line.size() > kLongestLine) {
        split_line(line, use);
        line.clear();
        in_colour_code = false;
      } else if (in_colour_code || c == '\x1b') {
        in_colour_code = std::isalpha(static_cast<unsigned char>(c)) == 0;
      } else if (c == 'e' && line.ends_with("\\u003")) {  // as in Docker's JSON
        line.replace(line.rfind('\\'), std::string::npos, ">");
      } else if (c >= ' ' && c <= '~') {
        line.push_back(c);
      } else if (c == '\t') {
        line.push_back(' ');
      }
    }
  }
  split_line(line, use);
}

}  // namespace manyrank::fakecomm
