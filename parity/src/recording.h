#pragma once

// A run's tensors on disk. Each rank has a folder with a log of entries and values, a list of its
// keys, and an index for each key. Recordings last for one check, so this is no format.

#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "manyrank/parity/entry.h"

namespace manyrank::parity {

// One rank's entry, as it was stored.
struct Piece {
  Entry entry;
  int rank = 0;
  std::int64_t round = 0;  // optimizer steps that the rank had made
  sim::Bytes values;

  [[nodiscard]] std::int64_t count() const { return values.size() / size_of(entry.type); }
};

class RankWriter {
 public:
  RankWriter(const std::filesystem::path& folder, int rank);

  // Returns the entry's step within its series.
  std::int64_t append(const Entry& entry, std::int64_t round, std::span<const std::byte> values);

 private:
  struct Series {
    std::size_t number = 0;
    std::int64_t steps = 0;
  };
  struct Stored {
    std::uint64_t digest = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  std::filesystem::path folder_;
  int rank_;
  std::uint64_t end_ = 0;
  std::map<Key, Series> series_;
  // A step mostly finds a parameter as the last one left it, and those bytes are stored once.
  std::map<Key, Stored> last_values_;
};

// Reads a finished run. Only its keys are kept in memory.
class Recording {
 public:
  explicit Recording(const std::filesystem::path& folder);

  // Rank by rank, in the order of their first entries.
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  // The most, and the fewest, that any rank with this key has.
  [[nodiscard]] std::int64_t steps(const Key& key) const;
  [[nodiscard]] std::int64_t common_steps(const Key& key) const;
  // In rank order.
  [[nodiscard]] std::vector<Piece> pieces(const Key& key, std::int64_t step) const;

 private:
  struct Holder {
    int rank = 0;
    std::filesystem::path index;
    std::int64_t steps = 0;
  };

  std::vector<Key> keys_;
  std::map<Key, std::vector<Holder>> holders_;
  int ranks_ = 0;
};

std::uint64_t digest_of(std::span<const std::byte> bytes);

}  // namespace manyrank::parity
