#pragma once

#include <array>
#include <string>
#include <vector>

#include "manyrank/sim/allocation.h"
#include "manyrank/sim/ids.h"

namespace manyrank::sim {

// What ranks had on their devices, with equal ranks in one row.
class MemoryTable {
 public:
  struct Figures {
    std::array<std::int64_t, kMemoryRoles> by_role{};
    std::int64_t reserved = 0;
    std::int64_t capacity = 0;
    std::vector<std::pair<Site, std::int64_t>> lines;
    int device = -1;  // only for a rank that has used several

    [[nodiscard]] std::int64_t allocated() const;
    bool operator==(const Figures&) const = default;
  };

  void add(int rank, Figures figures);
  [[nodiscard]] bool empty() const { return rows_.empty(); }

  // Each line follows a newline. The last ones are the fullest rank's source lines.
  [[nodiscard]] std::string to_text() const;
  [[nodiscard]] std::string to_json() const;

 private:
  struct Row {
    std::vector<int> ranks;
    Figures figures;
  };

  std::vector<Row> rows_;
};

}  // namespace manyrank::sim
