#include "manyrank/sim/explanation.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "manyrank/sim/code_site.h"

namespace manyrank::sim {
namespace {

// The report's `sites` and `ranks` are complete; the text stops here.
constexpr std::size_t kMaxRows = 12;
constexpr std::size_t kFewRows = 8;
// A list of ranks with equal gaps is cut short from this length on.
constexpr std::size_t kLongProgression = 9;

template <typename T>
void sort_unique(std::vector<T>& items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

// Writes "rank 6" as "rank r+1", if `self` is 5. Offsets wrap around at `size`.
std::string relative_to(int self, int size, std::string text) {
  constexpr std::string_view kWord = "rank ";
  for (std::size_t at = 0; (at = text.find(kWord, at)) != std::string::npos;) {
    at += kWord.size();
    int peer = 0;
    const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), peer);
    if (error != std::errc()) continue;
    int offset = peer - self;
    if (peer < size && 2 * offset > size) offset -= size;
    if (2 * offset <= -size) offset += size;
    text.replace(at, end - &text[at], offset == 0 ? "r" : fmt::format("r{:+}", offset));
  }
  return text;
}

}  // namespace

std::string name_ranks(std::vector<int> ranks) {
  sort_unique(ranks);
  if (ranks.size() >= kLongProgression && ranks[1] - ranks[0] > 1 &&
      std::ranges::adjacent_find(
          ranks, [&](int a, int b) { return b - a != ranks[1] - ranks[0]; }) == ranks.end()) {
    return fmt::format("ranks {}, {}, ..., {}", ranks[0], ranks[1], ranks.back());
  }
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last != first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string name_site(const Site& site) {
  if (!site.known()) return "";
  std::error_code ignored;
  const std::string here = std::filesystem::current_path(ignored).string() + "/";
  const std::size_t skip = here.size() > 1 && site.file.starts_with(here) ? here.size() : 0;
  if (site.line == 0) return site.file.substr(skip);
  return fmt::format("{}:{}", site.file.substr(skip), site.line);
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void Explanation::add(int rank, const Site& where, std::string what, bool odd_one) {
  const Site site = source_line_of(where);
  if (site.known()) sites_.push_back({rank, site});
  const auto [same, is_new] = row_of_.try_emplace({site, what}, rows_.size());
  if (is_new) rows_.push_back({{}, site, std::move(what), odd_one});
  rows_[same->second].ranks.push_back(rank);
}

Finding Explanation::finish(FindingKind kind, std::string_view headline,
                            std::string_view advice) const {
  Finding finding{.kind = kind, .message = std::string(headline), .sites = sites_};
  for (const Row& row : rows_) {
    finding.ranks.insert(finding.ranks.end(), row.ranks.begin(), row.ranks.end());
  }
  sort_unique(finding.ranks);
  std::ranges::stable_sort(finding.sites, {}, &RankSite::rank);
  finding.sites.erase(std::ranges::unique(finding.sites).begin(), finding.sites.end());

  finding.message += fmt::format("{}\n  {}", table(2, kMaxRows), advice);
  return finding;
}

// In a ring or a pipeline each rank names another peer, but all do the same to their neighbour.
std::vector<Explanation::Row> Explanation::relative_rows() const {
  int size = 0;
  for (const Row& row : rows_) size = std::max(size, std::ranges::max(row.ranks) + 1);
  std::vector<std::pair<Site, std::string>> keys;
  std::map<std::pair<Site, std::string>, std::vector<int>> alike;
  for (const Row& row : rows_) {
    keys.emplace_back(row.site,
                      row.ranks.size() == 1 ? relative_to(row.ranks[0], size, row.what) : row.what);
    if (row.ranks.size() == 1) alike[keys.back()].push_back(row.ranks[0]);
  }
  std::vector<Row> rows;
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    const std::vector<int>& ranks = alike[keys[index]];
    if (ranks.size() < 3) {
      rows.push_back(rows_[index]);
    } else if (ranks.front() == rows_[index].ranks.front()) {
      rows.push_back({ranks, keys[index].first, keys[index].second, false});
    }
  }
  return rows;
}

std::string Explanation::table(int indent, std::size_t most_rows) const {
  std::vector<Row> shown = rows_.size() > std::min(kFewRows, most_rows) ? relative_rows() : rows_;
  const std::size_t hidden = shown.size() - std::min(shown.size(), most_rows);
  if (hidden != 0) {
    std::ranges::stable_partition(shown, &Row::odd_one);
    shown.resize(most_rows);
  }
  std::size_t ranks_width = 0;
  std::size_t site_width = 0;
  for (const Row& row : shown) {
    ranks_width = std::max(ranks_width, name_ranks(row.ranks).size());
    if (row.site.known()) site_width = std::max(site_width, name_site(row.site).size() + 2);
  }
  std::string text;
  for (const Row& row : shown) {
    text += fmt::format("\n{:{}}{:{}}  {:{}}{}{}", "", indent, name_ranks(row.ranks), ranks_width,
                        name_site(row.site), site_width, row.what,
                        row.odd_one ? "  <- the odd one out" : "");
  }
  return hidden == 0
             ? text
             : fmt::format("{}\n{:{}}and {}", text, "", indent, counted(hidden, "more row"));
}

}  // namespace manyrank::sim
