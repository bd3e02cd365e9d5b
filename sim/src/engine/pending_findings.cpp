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

void add_tagged(Report& report, Finding finding, Severity severity, int world, const TestTag& tag) {
  finding.world = world;
  finding.test = tag.id;
  if (tag.is_excused) {
    report.excused.insert(fmt::format("{} in {}", name_of(finding.kind), tag.id));
  } else {
    (severity == Severity::error ? report.findings : report.warnings).push_back(std::move(finding));
  }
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
  if (severity == Severity::silent) {
    silenced_.emplace(remark.kind, remark.rows.back().site);
    return false;
  }
  std::set<int> ranks;
  for (const Remark::Row& row : remark.rows) ranks.insert(row.rank);
  TestTag tag = worlds_.tag_for(remark.kind, ranks);
  const bool goes_on = tag.is_excused || (!tag.id.empty() && worlds_.current_test()->runs_here);
  if (severity == Severity::error && !goes_on) {
    add_error(std::move(remark));
    return true;
  }
  Other& other = others_[{tag.id, std::move(key)}];
  other.merged.absorb(std::move(remark));
  tag.runs.merge(other.test.runs);
  other.test = std::move(tag);
  other.severity = severity;
  return false;
}

void PendingFindings::blame_bad_ends() {
  std::vector<std::pair<Remark, bool>> blamed = bad_ends_;
  if (!blamed.empty() && !errors_.empty() && !is_failure(errors_.front().kind())) {
    const Finding first = errors_.front().finding();
    const bool is_hang = first.kind == FindingKind::deadlock || first.kind == FindingKind::stall;
    std::erase_if(blamed, [&](const auto& one) {
      return !is_hang || std::ranges::count(first.ranks, lowest_rank(one.first)) == 0;
    });
  }
  if (blamed.empty()) return;
  errors_.clear();
  index_of_.clear();
  for (auto& [remark, by_signal] : blamed) add_error(std::move(remark), by_signal);
}

std::optional<Finding> PendingFindings::first_bad_end() const {
  if (bad_ends_.empty()) return std::nullopt;
  MergedRemark merged;
  for (const auto& [remark, by_signal] : bad_ends_) {
    if (key_of(remark) == key_of(bad_ends_.front().first)) merged.absorb(remark);
  }
  return finding_of(merged.remark);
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

void PendingFindings::add_others_to(Report& report, int world,
                                    std::optional<std::uint64_t> run) const {
  for (const auto& [key, one] : others_) {
    if (run && !one.test.runs.contains(*run)) continue;
    add_tagged(report, finding_of(one.merged.remark), one.severity, world, one.test);
  }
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

void FindingsByWorld::add_to(Report& report, std::optional<std::uint64_t> run) {
  const std::vector<Finding> last = std::exchange(report.findings, {});
  for (const WorldId id : worlds_.ids()) {
    const Worlds::World& world = worlds_[id];
    (*this)[id].add_others_to(report, world.number, run);
    if (run && !world.test.runs.contains(*run)) continue;
    for (const Finding& finding : world.verdict) {
      add_tagged(report, finding, Severity::error, world.number, world.test);
    }
  }
  report.findings.insert(report.findings.end(), last.begin(), last.end());
}

}  // namespace manyrank::sim
