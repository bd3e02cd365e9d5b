#include "manyrank/sim/controls.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "manyrank/sim/code_site.h"
#include "manyrank/sim/variables.h"

namespace manyrank::sim {
namespace {

constexpr std::string_view kAllWarnings = "warnings";

template <typename... Args>
[[noreturn]] void refuse_control(fmt::format_string<Args...> text, Args&&... args) {
  throw std::invalid_argument(fmt::format(text, std::forward<Args>(args)...));
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> items;
  std::istringstream in(text);
  for (std::string item; std::getline(in >> std::ws, item, separator);) {
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

bool can_go_on_after(FindingKind kind) {
  using enum FindingKind;
  constexpr std::array kFinal{
      collective_mismatch, deadlock,      unsupported_overlap, invalid_buffer,
      duplicate_device,    out_of_memory, rank_failed,         stall,
      internal_error};
  return std::ranges::count(kFinal, kind) == 0;
}

Rule parse_rule(const std::string& text, Severity severity) {
  const std::size_t at = text.find('@');
  Rule rule{severity, text.substr(0, at)};
  if (rule.kind != kAllWarnings && !can_go_on_after(kind_named(rule.kind)) &&
      severity != Severity::error) {
    refuse_control("{} is always fatal: a run cannot go on after it", rule.kind);
  }
  if (at == std::string::npos) return rule;
  rule.file = text.substr(at + 1);
  if (const std::size_t colon = rule.file.rfind(':'); colon != std::string::npos) {
    rule.line = parse_number<int>(rule.file.substr(colon + 1)).value_or(0);
    rule.file.resize(rule.line > 0 ? colon : 0);
  }
  if (rule.file.empty()) refuse_control("'{}' is not KIND, KIND@FILE or KIND@FILE:LINE", text);
  if (rule.file.starts_with("./")) rule.file.erase(0, 2);
  return rule;
}

Fault parse_fault(const std::string& text) {
  const std::vector<std::string> parts = split(text, ':');
  const bool has_form =
      parts.size() == 3 && parts[1].starts_with("rank=") && parts[2].starts_with("at=");
  const int rank = has_form ? parse_number<int>(parts[1].substr(5)).value_or(-1) : -1;
  const auto at = has_form ? parse_number<std::uint64_t>(parts[2].substr(3)).value_or(0) : 0;
  if (rank < 0 || at == 0) {
    refuse_control("a fault is KIND:rank=R:at=K with K from 1, like kill:rank=1:at=3, not '{}'",
                   text);
  }
  return {Fault::kind_named(parts[0]), rank, at};
}

}  // namespace

bool Rule::applies_to(FindingKind found, Severity usual, const std::vector<Site>& sites) const {
  if (kind == kAllWarnings ? usual != Severity::warning : kind != name_of(found)) return false;
  return file.empty() || std::ranges::any_of(sites, [&](const Site& where) {
           const Site site = source_line_of(where);
           const std::string path = "/" + site.file;
           return (line == 0 || line == site.line) &&
                  (path.ends_with("/" + file) ||
                   fnmatch(("*/" + file).c_str(), path.c_str(), 0) == 0);
         });
}

Fault::Kind Fault::kind_named(std::string_view name) {
  if (name == "kill") return Kind::kill;
  if (name == "oom") return Kind::oom;
  if (name == "comm-error") return Kind::comm_error;
  refuse_control("a fault is kill, oom or comm-error, not '{}'", name);
}

std::string Fault::describe() const {
  if (kind == Kind::oom) return fmt::format("allocation {} of rank {} failed on demand", at, rank);
  return fmt::format(
      fmt::runtime(kind == Kind::kill
                       ? "rank {} was killed on demand at its NCCL call {}"
                       : "a communicator of rank {} failed on demand at its NCCL call {}"),
      rank, at);
}

void Controls::check(int ranks) const {
  (void)rules();
  if (dry_run && on_gpu) refuse_control("a dry run uses no GPU: leave out --on gpu");
  for (const Fault& fault : fault_list()) {
    if (fault.rank >= ranks)
      refuse_control("a fault names rank {}, but the last is {}", fault.rank, ranks - 1);
  }
}

std::vector<Rule> Controls::rules() const {
  std::vector<Rule> all;
  for (const auto& [list, severity] : {std::pair(&silence, Severity::silent),
                                       {&warn, Severity::warning},
                                       {&fatal, Severity::error}}) {
    for (const std::string& text : split(*list, ',')) all.push_back(parse_rule(text, severity));
  }
  std::ranges::stable_sort(all, {}, [](const Rule& rule) {
    return std::tuple(rule.line != 0, !rule.file.empty(), rule.kind != kAllWarnings);
  });
  return all;
}

std::vector<Fault> Controls::fault_list() const {
  std::vector<Fault> all;
  for (const std::string& text : split(faults, ',')) {
    if (const Fault fault = parse_fault(text); std::ranges::count(all, fault) == 0)
      all.push_back(fault);
  }
  return all;
}

Severity severity_under(const std::vector<Rule>& rules, FindingKind kind, Severity usual,
                        const std::vector<Site>& sites) {
  Severity severity = usual;
  for (const Rule& rule : rules) {
    if (rule.applies_to(kind, usual, sites)) severity = rule.severity;
  }
  return severity;
}

}  // namespace manyrank::sim
