#include "manyrank/sim/report.h"

#include <fmt/format.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr int kReportFormat = 1;

constexpr std::array<std::string_view, 26> kKindNames{"collective-mismatch",
                                                      "p2p-mismatch",
                                                      "group-mismatch",
                                                      "deadlock",
                                                      "unsupported-overlap",
                                                      "invalid-buffer",
                                                      "duplicate-device",
                                                      "out-of-memory",
                                                      "rank-failed",
                                                      "stall",
                                                      "replica-divergence",
                                                      "parity-mismatch",
                                                      "not-comparable",
                                                      "stream-race",
                                                      "use-after-free",
                                                      "order-hazard",
                                                      "foreign-device",
                                                      "overflow",
                                                      "nothing-checked",
                                                      "invalid-call",
                                                      "internal-error",
                                                      "repeated-data",
                                                      "same-randomness",
                                                      "file-race",
                                                      "timeout",
                                                      "invalid-launch"};

nlohmann::ordered_json to_json(const Finding& finding, std::string_view severity) {
  auto sites = nlohmann::ordered_json::array();
  for (const auto& [rank, site] : finding.sites) {
    sites.push_back({{"rank", rank}, {"file", site.file}, {"line", site.line}});
  }
  nlohmann::ordered_json json{{"kind", name_of(finding.kind)},
                              {"severity", severity},
                              {"ranks", finding.ranks},
                              {"message", finding.message},
                              {"sites", sites}};
  if (!finding.traceback.empty()) json["traceback"] = finding.traceback;
  if (finding.world != 0) json["world"] = finding.world;
  if (!finding.test.empty()) json["test"] = finding.test;
  return json;
}

// With the report's own, those of the ranks whose exit was no finding.
std::set<std::string> all_notices(const Report& report) {
  std::set<std::string> notices = report.notices;
  for (const Finding& exit : report.harmless_exits) {
    notices.insert(exit.message.substr(0, exit.message.find('\n')) + ", and left no peer waiting");
  }
  return notices;
}

// Puts a line before each run of findings that share a world and a test.
class Headings {
 public:
  explicit Headings(int worlds) : names_worlds_(worlds > 1) {}

  std::string before(const Finding& finding) {
    std::vector<std::string> places;
    if (names_worlds_ && finding.world != 0)
      places.push_back(fmt::format("world {}", finding.world));
    if (!finding.test.empty()) places.push_back(finding.test);
    if (std::exchange(last_, places) == places) return "";
    if (places.empty()) return "manyrank: in the command itself:\n";
    return fmt::format("manyrank: in {}:\n", fmt::join(places, ", "));
  }

 private:
  bool names_worlds_;
  std::vector<std::string> last_;
};

}  // namespace

std::string_view name_of(FindingKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

std::span<const std::string_view> kind_names() { return kKindNames; }

FindingKind kind_named(std::string_view name) {
  const auto* const found = std::ranges::find(kKindNames, name);
  if (found != kKindNames.end()) return static_cast<FindingKind>(found - kKindNames.begin());
  throw std::invalid_argument(
      fmt::format("there is no kind '{}'. The kinds are {}", name, fmt::join(kKindNames, ", ")));
}

std::string to_text(const Finding& finding) {
  return fmt::format("{}: {}", name_of(finding.kind), finding.message);
}

Finding internal_error(std::string_view error) {
  return {.kind = FindingKind::internal_error,
          .message = fmt::format(
              "{}\n  manyrank itself failed, so this run says nothing about your program. Unless "
              "the cause above is yours to mend, report it as a bug, with this text, the command "
              "and the output of `manyrank doctor`.",
              error)};
}

void Report::keep_warnings_of(const Report& earlier, std::uint64_t earlier_seed) {
  silenced.insert(earlier.silenced.begin(), earlier.silenced.end());
  for (const Finding& warning : earlier.warnings) {
    const auto is_same = [&](const Finding& own) {
      return own.kind == warning.kind && own.sites == warning.sites;
    };
    if (std::ranges::any_of(warnings, is_same)) continue;
    warnings.push_back(warning);
    // A warning that is carried over several seeds names only the one that showed it.
    constexpr std::string_view kSeen = "\n  It was seen with seed ";
    if (warning.message.find(kSeen) == std::string::npos) {
      warnings.back().message += fmt::format("{}{}.", kSeen, earlier_seed);
    }
  }
}

void Report::add_failure(std::string message) {
  findings.push_back(harmless_exits.empty()
                         ? Finding{.kind = FindingKind::rank_failed, .message = std::move(message)}
                         : harmless_exits.back());
  if (!harmless_exits.empty()) harmless_exits.pop_back();
}

int Report::exit_status() const {
  std::set<std::pair<int, std::string>> places;
  for (const Finding& finding : findings) {
    const bool is_root_cause = places.emplace(finding.world, finding.test).second;
    const bool is_failure =
        finding.kind == FindingKind::rank_failed || finding.kind == FindingKind::out_of_memory;
    if (is_root_cause && !is_failure) return 3;
  }
  return findings.empty() ? 0 : 1;
}

std::string Report::to_json() const {
  auto list = nlohmann::ordered_json::array();
  for (const Finding& finding : findings) list.push_back(sim::to_json(finding, "error"));
  for (const Finding& finding : warnings) list.push_back(sim::to_json(finding, "warning"));
  nlohmann::ordered_json json{{"format", kReportFormat},
                              {"ranks", ranks},
                              {"findings", list},
                              {"checked_calls", checked_calls},
                              {"unchecked_groups", unchecked_groups},
                              {"notices", all_notices(*this)},
                              {"interrupted", interrupted}};
  if (gloo_calls != 0) json["gloo_calls"] = gloo_calls;
  if (!silenced.empty()) json["silenced"] = silenced;
  if (worlds != 0) json["worlds"] = worlds;
  if (!excused.empty()) json["excused"] = excused;
  if (!killed_ranks.empty()) json["killed_ranks"] = killed_ranks;
  if (is_dry_run) {
    std::vector<int> all(ranks);
    std::iota(all.begin(), all.end(), 0);
    json["dry_run"] = {{"running_ranks", running_ranks.empty() ? all : running_ranks}};
  }
  for (const Section& section : sections)
    json[section.key] = nlohmann::ordered_json::parse(section.json);
  return json.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

std::string Report::to_text() const {
  std::string text;
  for (const std::string& notice : all_notices(*this))
    text += fmt::format("manyrank: {}\n", notice);
  for (const std::string& group : unchecked_groups) {
    text += fmt::format("manyrank: not checked: {}\n", group);
  }
  for (const std::string& one : silenced) text += fmt::format("manyrank: silenced: {}\n", one);
  for (const std::string& one : excused) text += fmt::format("manyrank: excused: {}\n", one);
  Headings headings(worlds);
  for (const Finding& finding : warnings) {
    text +=
        fmt::format("{}manyrank: warning: {}\n", headings.before(finding), sim::to_text(finding));
  }
  for (const Section& section : sections) text += section.text;
  for (const Finding& finding : findings) {
    text += fmt::format("{}{}manyrank: {}\n", headings.before(finding), finding.traceback,
                        sim::to_text(finding));
  }
  const std::string_view dry = is_dry_run ? "; a dry run, so no number was checked" : "";
  if (!findings.empty()) return text;
  if (interrupted) {
    return text +
           fmt::format("manyrank: interrupted after {}{}\n", counted(checked_calls, "call"), dry);
  }
  if (over_real_nccl) return text + "manyrank: the run over real NCCL has ended\n";
  if (checked_calls + gloo_calls == 0) {
    return text + fmt::format("manyrank: nothing was checked: no NCCL call was made{}\n", dry);
  }
  std::string calls = counted(checked_calls, "NCCL call");
  if (gloo_calls != 0) calls += " and " + counted(gloo_calls, "Gloo call");
  std::string where = worlds > 1 ? fmt::format("{} worlds of up to ", worlds) : "";
  if (!running_ranks.empty()) where += fmt::format("{} of ", running_ranks.size());
  return text + fmt::format("manyrank: {} in {} on {}{}{}\n",
                            warnings.empty() ? "no findings" : counted(warnings.size(), "warning"),
                            calls, where, counted(ranks, "rank"), dry);
}

std::string Report::write(const std::string& json_path, const std::string& trace_path,
                          const std::string& html_path) const {
  std::string errors;
  const auto save = [&](std::string_view what, const std::string& path, const std::string& text) {
    if (std::ofstream(path) << text << std::flush) return;
    errors +=
        fmt::format("manyrank: cannot write the {} to {}: {}\n", what, path, std::strerror(errno));
  };
  if (!json_path.empty()) save("report", json_path, to_json());
  if (!trace_path.empty())
    save("trace", trace_path, trace.empty() ? R"({"traceEvents":[]})" : trace);
  if (!html_path.empty()) save("page", html_path, to_html());
  return errors;
}

}  // namespace manyrank::sim
