#include "report/memory_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "manyrank/sim/explanation.h"
#include "manyrank/sim/topology.h"

namespace manyrank::sim {
namespace {

constexpr std::array<const char*, kMemoryRoles> kRoleKeys{
    "parameters", "gradients", "optimizer_state", "activations", "temporaries"};
constexpr std::size_t kMostMemoryRows = 24;

using Cells = std::vector<std::string>;

// The first column is aligned left, and the others right.
std::string aligned(const std::vector<Cells>& rows) {
  constexpr std::size_t kWidestCell = 24;  // a longer list of ranks gets a line of its own
  std::vector<std::size_t> widths(rows.front().size());
  for (const Cells& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at) {
      if (row[at].size() <= kWidestCell) widths[at] = std::max(widths[at], row[at].size());
    }
  }
  std::string text;
  for (const Cells& row : rows) {
    text += fmt::format("\n  {:<{}}", row[0], widths[0]);
    if (row[0].size() > kWidestCell) text += fmt::format("\n  {:<{}}", "", widths[0]);
    for (std::size_t at = 1; at < row.size(); ++at)
      text += fmt::format("  {:>{}}", row[at], widths[at]);
  }
  return text;
}

}  // namespace

std::int64_t MemoryTable::Figures::allocated() const {
  return std::reduce(by_role.begin(), by_role.end());
}

void MemoryTable::add(int rank, Figures figures) {
  const auto same = std::ranges::find(rows_, figures, &Row::figures);
  same != rows_.end() ? same->ranks.push_back(rank) : rows_.push_back({{rank}, std::move(figures)});
}

// Rows that would read alike are folded too.
std::string MemoryTable::to_text() const {
  const auto fullness = [](const Row& row) { return row.figures.allocated(); };
  std::vector<Row> rows = rows_;
  std::ranges::stable_sort(rows, std::greater(), fullness);
  std::vector<std::pair<std::vector<int>, Cells>> folded;
  for (const auto& [ranks, figures] : rows) {
    Cells cells{figures.device < 0 ? "" : fmt::format(" on cuda:{}", figures.device)};
    for (const std::int64_t bytes : figures.by_role) cells.push_back(format_size(bytes));
    for (const std::int64_t bytes :
         {figures.allocated(), figures.reserved,
          std::max<std::int64_t>(figures.capacity - figures.reserved, 0)}) {
      cells.push_back(format_size(bytes));
    }
    auto same = std::ranges::find(folded, cells, [](const auto& row) { return row.second; });
    if (same == folded.end()) same = folded.insert(same, {{}, cells});
    same->first.insert(same->first.end(), ranks.begin(), ranks.end());
  }
  const std::string fullest = name_ranks(rows.front().ranks) + folded.front().second[0];
  const std::size_t hidden = folded.size() - std::min(folded.size(), kMostMemoryRows);
  folded.resize(folded.size() - hidden);
  std::ranges::stable_sort(folded, {}, [](const auto& row) { return std::ranges::min(row.first); });

  std::vector<Cells> table{{"", "parameters", "gradients", "optimizer", "activations",
                            "temporaries", "allocated", "reserved", "headroom"}};
  for (auto& [ranks, cells] : folded) {
    cells[0].insert(0, name_ranks(ranks));
    table.push_back(cells);
  }
  std::string text = aligned(table);
  if (hidden != 0) text += fmt::format("\n  and {} with less", counted(hidden, "row"));
  const auto& lines = rows.front().figures.lines;
  if (!lines.empty()) text += fmt::format("\n  These lines hold the most on {}:", fullest);
  for (const auto& [site, bytes] : lines) {
    text += fmt::format("\n  {:>12}  {}", format_size(bytes), name_site(site));
  }
  return text;
}

std::string MemoryTable::to_json() const {
  auto list = nlohmann::ordered_json::array();
  for (const auto& [ranks, figures] : rows_) {
    nlohmann::ordered_json row{{"ranks", ranks}};
    if (figures.device >= 0) row["device"] = figures.device;
    for (std::size_t role = 0; role < kMemoryRoles; ++role) {
      row[kRoleKeys.at(role)] = figures.by_role.at(role);
    }
    row["allocated"] = figures.allocated();
    row["reserved"] = figures.reserved;
    row["capacity"] = figures.capacity;
    row["headroom"] = figures.capacity - figures.reserved;
    row["lines"] = nlohmann::ordered_json::array();
    for (const auto& [site, bytes] : figures.lines) {
      row["lines"].push_back({{"file", site.file}, {"line", site.line}, {"bytes", bytes}});
    }
    list.push_back(std::move(row));
  }
  return list.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace manyrank::sim
