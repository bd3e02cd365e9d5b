#include "manyrank/sim/report.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr int kReportFormat = 1;

nlohmann::ordered_json to_json(const Finding& finding) {
  auto sites = nlohmann::ordered_json::array();
  for (const auto& [rank, site] : finding.sites) {
    sites.push_back({{"rank", rank}, {"file", site.file}, {"line", site.line}});
  }
  nlohmann::ordered_json json{{"kind", name_of(finding.kind)},
                              {"severity", "error"},
                              {"ranks", finding.ranks},
                              {"message", finding.message},
                              {"sites", sites}};
  if (!finding.traceback.empty()) json["traceback"] = finding.traceback;
  return json;
}

}  // namespace

std::string_view name_of(FindingKind kind) {
  constexpr std::array<std::string_view, 13> kNames{
      "collective-mismatch", "p2p-mismatch",   "group-mismatch",     "deadlock",
      "unsupported-overlap", "invalid-buffer", "duplicate-device",   "out-of-memory",
      "rank-failed",         "stall",          "replica-divergence", "parity-mismatch",
      "not-comparable"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string to_text(const Finding& finding) {
  return fmt::format("{}: {}", name_of(finding.kind), finding.message);
}

int Report::exit_status() const {
  if (findings.empty()) return 0;
  const FindingKind cause = findings.front().kind;
  return cause == FindingKind::rank_failed || cause == FindingKind::out_of_memory ? 1 : 3;
}

std::string Report::to_json() const {
  auto list = nlohmann::ordered_json::array();
  for (const Finding& finding : findings) list.push_back(sim::to_json(finding));
  nlohmann::ordered_json json{{"format", kReportFormat},
                              {"ranks", ranks},
                              {"findings", list},
                              {"checked_calls", checked_calls},
                              {"unchecked_groups", unchecked_groups},
                              {"notices", notices},
                              {"interrupted", interrupted}};
  for (const Section& section : sections)
    json[section.key] = nlohmann::ordered_json::parse(section.json);
  return json.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

std::string Report::to_text() const {
  std::string text;
  for (const std::string& notice : notices) text += fmt::format("manyrank: {}\n", notice);
  for (const std::string& group : unchecked_groups) {
    text += fmt::format("manyrank: not checked: {}\n", group);
  }
  for (const Section& section : sections) text += section.text;
  for (const Finding& finding : findings) {
    text += fmt::format("{}manyrank: {}\n", finding.traceback, sim::to_text(finding));
  }
  if (!findings.empty()) return text;
  if (interrupted) {
    return text + fmt::format("manyrank: interrupted after {}\n", counted(checked_calls, "call"));
  }
  if (checked_calls == 0) return text + "manyrank: nothing was checked: no NCCL call was made\n";
  return text + fmt::format("manyrank: no findings in {} on {}\n",
                            counted(checked_calls, "NCCL call"), counted(ranks, "rank"));
}

}  // namespace manyrank::sim
