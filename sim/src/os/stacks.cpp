#include "os/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <thread>
#include <utility>

#include "manyrank/sim/code_site.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr int kFramesShown = 24;

bool has_any(const std::string& line, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return line.find(part) != std::string::npos; });
}

// Empty for a line that says nothing of the user's program.
std::string readable_frame(const std::string& line) {
  if (!line.starts_with('@')) return line.starts_with(' ') ? line : "";
  if (has_any(line, {"/libmanyrank", "/libc.so", "/libstdc++"})) return "";
  const std::size_t space = line.find(' ');
  const Site site{line.substr(space + 1), 0, std::stoull(line.substr(1, space), nullptr, 16)};
  return "  " + name_site(source_line_of(site));
}

std::string readable_stack(const std::string& raw) {
  std::string text;
  std::istringstream lines(raw);
  int frames = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("Thread ") || line.starts_with("Current thread ")) {
      text += text.empty() ? "" : "  and in another thread:\n";
      frames = 0;
    }
    // The frames from here outward are those that have started the rank.
    if (line.ends_with(" in run_rank") && has_any(line, {"/manyrank/"})) frames = kFramesShown + 1;
    line = frames > kFramesShown ? "" : readable_frame(line);
    if (line.empty()) continue;
    text += (++frames > kFramesShown ? "  ..." : line) + "\n";
  }
  return text.empty() ? "  it did not answer\n" : text;
}

}  // namespace

std::string await_stack(const std::function<std::string()>& read) {
  std::string text;
  for (int tries = 0; tries < 200; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (const std::string before = std::exchange(text, read()); !text.empty() && text == before)
      break;
  }
  return text;
}

std::string describe_stacks(const std::map<int, std::string>& by_rank) {
  std::vector<std::pair<std::string, std::vector<int>>> stacks;
  for (const auto& [rank, raw] : by_rank) {
    const std::string stack = readable_stack(raw);
    auto same = std::ranges::find(stacks, stack, [](const auto& entry) { return entry.first; });
    if (same == stacks.end()) same = stacks.insert(same, {stack, {}});
    same->second.push_back(rank);
  }
  std::string text;
  for (const auto& [stack, ranks] : stacks) {
    text += fmt::format("The stack of {}, innermost call first:\n{}", name_ranks(ranks), stack);
  }
  return text;
}

}  // namespace manyrank::sim
