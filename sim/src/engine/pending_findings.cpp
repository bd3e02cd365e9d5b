#include "engine/pending_findings.h"

#include <fmt/format.h>

#include <algorithm>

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

PendingFindings::Key PendingFindings::key_of(const Remark& remark) {
  std::set<Site> sites;
  for (const Remark::Row& row : remark.rows) sites.insert(row.site);
  return {remark.kind, remark.headline, {sites.begin(), sites.end()}};
}

// A loop makes the same remark again and again, with other sizes perhaps. A rank's first rows stay.
void PendingFindings::MergedRemark::absorb(Remark other) {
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

bool PendingFindings::classify_even_if_closed(Remark remark, Severity usual) {
  Key key = key_of(remark);
  const Severity severity = severity_under(rules_, remark.kind, usual, std::get<2>(key));
  if (severity == Severity::silent) silenced_.emplace(remark.kind, remark.rows.back().site);
  if (severity == Severity::warning) {
    warnings_[std::move(key)].absorb(std::move(remark));
  } else if (severity == Severity::error) {
    add_error(std::move(remark));
  }
  return severity == Severity::error;
}

void PendingFindings::add_root_cause(const Remark& remark) {
  if (is_closed_ || !classify(remark, Severity::error) || root_cause_) return;
  root_cause_ = finding_of(remark);
}

void PendingFindings::add_error(Remark remark, bool by_signal) {
  const auto [entry, is_new] = index_of_.try_emplace(key_of(remark), errors_.size());
  if (is_new) errors_.emplace_back(MergedRemark(), by_signal);
  std::get<MergedRemark>(errors_[entry->second].content).absorb(std::move(remark));
}

FindingKind PendingFindings::Error::kind() const {
  const auto* const whole = std::get_if<Finding>(&content);
  return whole != nullptr ? whole->kind : std::get<MergedRemark>(content).remark.kind;
}

Finding PendingFindings::Error::finding() const {
  const auto* const whole = std::get_if<Finding>(&content);
  return whole != nullptr ? *whole : finding_of(std::get<MergedRemark>(content).remark);
}

std::vector<Finding> PendingFindings::verdict() const {
  if (root_cause_) return {*root_cause_};
  if (errors_.empty()) return {};
  const Error& first = errors_.front();
  if (is_failure(first.kind())) {
    // The peers of a killed rank can raise (through Gloo, say) before its death is known.
    const auto killed = std::ranges::find(errors_, true, &Error::by_signal);
    if (killed == errors_.end() || first.by_signal) return {first.finding()};
    return {killed->finding(), first.finding()};
  }
  // No mistake of these kinds follows from another, so time does not choose among them.
  std::optional<Finding> chosen;
  for (const Error& error : errors_) {
    if (error.kind() != first.kind()) continue;
    Finding finding = error.finding();
    if (!chosen || finding.ranks < chosen->ranks) chosen = std::move(finding);
  }
  return {chosen.value()};
}

void PendingFindings::add_warnings_to(Report& report) const {
  for (const auto& [key, one] : warnings_) report.warnings.push_back(finding_of(one.remark));
  for (const auto& [kind, site] : silenced_) {
    report.silenced.insert(
        fmt::format("{}{}{}", name_of(kind), site.known() ? " at " : "", name_site(site)));
  }
}

Finding PendingFindings::finding_of(const Remark& remark) {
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
