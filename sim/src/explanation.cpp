#include "manyrank/sim/explanation.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "manyrank/sim/code_site.h"

namespace manyrank::sim {
namespace {

// The report's `sites` and `ranks` are complete; the text stops here.
constexpr std::size_t kMaxRows = 24;

template <typename T>
void sort_unique(std::vector<T>& items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

}  // namespace

std::string name_ranks(std::vector<int> ranks) {
  sort_unique(ranks);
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
  const auto same = std::ranges::find_if(
      rows_, [&](const Row& row) { return row.site == site && row.what == what; });
  if (same == rows_.end()) {
    rows_.push_back({{rank}, site, std::move(what), odd_one});
  } else {
    same->ranks.push_back(rank);
  }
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

  std::vector<Row> shown = rows_;
  if (shown.size() > kMaxRows) {
    std::ranges::stable_partition(shown, &Row::odd_one);
    shown.resize(kMaxRows);
  }
  std::size_t ranks_width = 0;
  std::size_t site_width = 0;
  for (const Row& row : shown) {
    ranks_width = std::max(ranks_width, name_ranks(row.ranks).size());
    if (row.site.known()) site_width = std::max(site_width, name_site(row.site).size() + 2);
  }
  for (const Row& row : shown) {
    finding.message +=
        fmt::format("\n  {:{}}  {:{}}{}{}", name_ranks(row.ranks), ranks_width, name_site(row.site),
                    site_width, row.what, row.odd_one ? "  <- the odd one out" : "");
  }
  if (shown.size() < rows_.size()) {
    finding.message += fmt::format("\n  and {}", counted(rows_.size() - shown.size(), "more row"));
  }
  finding.message += fmt::format("\n  {}", advice);
  return finding;
}

}  // namespace manyrank::sim
