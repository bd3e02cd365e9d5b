#include "manyrank/sim/output_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "manyrank/sim/report.h"

namespace manyrank::sim {
namespace {

namespace fs = std::filesystem;

struct Output {
  std::string_view what;
  std::string path;
  std::string_view suffix;     // the usual one
  std::string_view beginning;  // of every such file that manyrank writes
};

// Writing to a pipe, or to /dev/stdout, replaces nothing.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  const fs::path folder = path.parent_path();
  return folder == "/dev" || folder == "/dev/fd" || folder == "/proc/self/fd" ||
         fs::is_other(path, ignored);
}

bool has_contents(const fs::path& path) {
  std::error_code missing;
  return fs::file_size(path, missing) > 0 && !missing;
}

fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored) || resolved(one) == resolved(other);
}

// A file may be a whole word, follow an '=', or be a word of the text after `sh -c`.
std::vector<std::string> names_in(const std::vector<std::string>& command) {
  constexpr std::string_view kSeparators = " \t\n=,;&|<>()'\"";
  std::vector<std::string> names = command;
  for (const std::string& word : command) {
    names.push_back(word.substr(word.find('=') + 1));
    for (std::size_t begin = 0; begin < word.size();) {
      const std::size_t end = std::min(word.find_first_of(kSeparators, begin), word.size());
      names.push_back(word.substr(begin, end - begin));
      begin = end + 1;
    }
  }
  std::erase(names, "");
  return names;
}

bool holds_something_else(const Output& output) {
  if (!has_contents(output.path) || resolved(output.path).extension() == output.suffix)
    return false;
  std::string first(output.beginning.size(), '\0');
  std::ifstream(output.path, std::ios::binary).read(first.data(), std::ssize(first));
  return first != output.beginning;
}

[[noreturn]] void refuse_output(const Output& output, std::string_view why) {
  throw std::invalid_argument(
      fmt::format("the {} would replace {}, which {}. Give the {} a file of its own.", output.what,
                  output.path, why, output.what));
}

Report unfinished_report() {
  return {.findings = {{.kind = FindingKind::nothing_checked,
                        .message = "this run has no result: it is still going, did not start, or "
                                   "was killed"}},
          .interrupted = true};
}

}  // namespace

void claim(const OutputFiles& files, const std::vector<std::string>& command) {
  const std::array<Output, 3> outputs{{{"report", files.report, ".json", "{\n  \"format\":"},
                                       {"trace", files.trace, ".json", "{\"traceEvents\":"},
                                       {"page", files.html, ".html", "<!doctype html>"}}};
  std::array<std::string, 3> stale;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Output& output = outputs.at(index);
    if (output.path.empty() || is_stream(output.path)) continue;
    for (const std::string& name : names_in(command)) {
      if (is_same_file(name, output.path)) refuse_output(output, "the command names");
    }
    for (const Output& other : std::span(outputs).first(index)) {
      if (!other.path.empty() && is_same_file(other.path, output.path))
        refuse_output(output, fmt::format("is for the {}", other.what));
    }
    if (holds_something_else(output)) refuse_output(output, "holds something else");
    if (has_contents(output.path)) stale.at(index) = output.path;
  }
  // What cannot be written now is named when the run ends.
  (void)unfinished_report().write(stale[0], stale[1], stale[2]);
}

}  // namespace manyrank::sim
