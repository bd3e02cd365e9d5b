#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "manyrank/sim/report.h"

namespace manyrank::sim {

// "rank 3", or "ranks 0, 2, 4-7".
std::string name_ranks(std::vector<int> ranks);
// "train.py:41", with the path relative to the working directory if it lies below it.
std::string name_site(const Site& site);
// "1 call", "2 calls".
std::string counted(std::uint64_t count, std::string_view noun);

// Builds a finding from what each rank did. Ranks that did the same at one line share a row.
class Explanation {
 public:
  void add(int rank, const Site& where, std::string what, bool odd_one = false);
  [[nodiscard]] Finding finish(FindingKind kind, std::string_view headline,
                               std::string_view advice) const;
  // The rows alone, each after a newline.
  [[nodiscard]] std::string table(int indent, std::size_t most_rows) const;

 private:
  struct Row {
    std::vector<int> ranks;
    Site site;
    std::string what;
    bool odd_one;
  };
  [[nodiscard]] std::vector<Row> relative_rows() const;

  std::vector<Row> rows_;
  std::map<std::pair<Site, std::string>, std::size_t> row_of_;
  std::vector<RankSite> sites_;
};

}  // namespace manyrank::sim
