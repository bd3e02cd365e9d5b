#include "engine/docket.h"

#include <fmt/format.h>

#include <algorithm>

#include "manyrank/sim/code_site.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

bool is_failure(FindingKind kind) {
  return kind == FindingKind::rank_failed || kind == FindingKind::out_of_memory;
}

int lowest_rank(const Remark& remark) {
  return std::ranges::min(remark.rows, {}, &Remark::Row::rank).rank;
}

}  // namespace

Docket::Key Docket::key_of(const Remark& remark) {
  std::set<Site> sites;
  for (const Remark::Row& row : remark.rows) sites.insert(row.site);
  return {remark.kind, remark.headline, {sites.begin(), sites.end()}};
}

// A loop makes the same remark again and again, with other sizes perhaps. A rank's first rows stay.
void Docket::Case::absorb(Remark other) {
  constexpr int kRowsPerRank = 3;
  if (remark.rows.empty()) {
    remark = other;
    remark.rows.clear();
  } else if (!other.traceback.empty() && lowest_rank(other) < rows_by_rank.begin()->first) {
    remark.traceback = std::move(other.traceback);
  }
  for (Remark::Row& row : other.rows) {
    int& count = rows_by_rank[row.rank];
    if (count == kRowsPerRank || (count != 0 && std::ranges::count(remark.rows, row) != 0))
      continue;
    ++count;
    remark.rows.push_back(std::move(row));
  }
}

bool Docket::weigh(Remark remark, Severity usual) {
  Key key = key_of(remark);
  const Severity severity = severity_under(rules_, remark.kind, usual, std::get<2>(key));
  if (severity == Severity::silent) silenced_.emplace(remark.kind, remark.rows.back().site);
  if (severity == Severity::warning) {
    warnings_[std::move(key)].absorb(std::move(remark));
  } else if (severity == Severity::error) {
    accuse(std::move(remark));
  }
  return severity == Severity::error;
}

void Docket::accuse(Remark remark, bool by_signal) {
  const auto [entry, is_new] = suspect_of_.try_emplace(key_of(remark), suspects_.size());
  if (is_new) suspects_.emplace_back(Case(), by_signal);
  std::get<Case>(suspects_[entry->second].charge).absorb(std::move(remark));
}

FindingKind Docket::Suspect::kind() const {
  const auto* const whole = std::get_if<Finding>(&charge);
  return whole != nullptr ? whole->kind : std::get<Case>(charge).remark.kind;
}

Finding Docket::Suspect::finding() const {
  const auto* const whole = std::get_if<Finding>(&charge);
  return whole != nullptr ? *whole : finding_of(std::get<Case>(charge).remark);
}

std::vector<Finding> Docket::verdict() const {
  if (suspects_.empty()) return {};
  const Suspect& first = suspects_.front();
  if (is_failure(first.kind())) {
    // The peers of a killed rank can raise (through Gloo, say) before its death is known.
    const auto killed = std::ranges::find(suspects_, true, &Suspect::by_signal);
    if (killed == suspects_.end() || first.by_signal) return {first.finding()};
    return {killed->finding(), first.finding()};
  }
  // No mistake of these kinds follows from another, so time does not choose among them.
  std::optional<Finding> chosen;
  for (const Suspect& suspect : suspects_) {
    if (suspect.kind() != first.kind()) continue;
    Finding finding = suspect.finding();
    if (!chosen || finding.ranks < chosen->ranks) chosen = std::move(finding);
  }
  return {chosen.value()};
}

void Docket::add_warnings_to(Report& report) const {
  for (const auto& [key, one] : warnings_) report.warnings.push_back(finding_of(one.remark));
  for (const auto& [kind, site] : silenced_) {
    report.silenced.insert(fmt::format("{}{}{}", name_of(kind), site.known() ? " at " : "",
                                       name_site(source_line_of(site))));
  }
}

Finding Docket::finding_of(const Remark& remark) {
  std::vector<Remark::Row> rows = remark.rows;
  std::ranges::stable_sort(rows, {}, &Remark::Row::rank);
  Explanation explanation;
  std::vector<int> ranks;
  for (Remark::Row& row : rows) {
    explanation.add(row.rank, row.site, std::move(row.what));
    ranks.push_back(row.rank);
  }
  const bool several = ranks.front() != ranks.back() && !remark.plural.empty();
  std::string headline = several ? remark.plural : remark.headline;
  if (headline.starts_with(' ')) headline.insert(0, name_ranks(ranks));
  Finding finding = explanation.finish(remark.kind, headline, remark.advice);
  finding.traceback = remark.traceback;
  return finding;
}

}  // namespace manyrank::sim
