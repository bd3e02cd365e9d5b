#include "recording.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>
#include <utility>

#include "manyrank/sim/report.h"
#include "manyrank/sim/wire.h"

namespace manyrank::parity {
namespace {

namespace fs = std::filesystem;

// One step in an index. It is written last, so a rank that is killed leaves only whole steps.
struct Slot {
  std::uint64_t entry_offset = 0;
  std::uint64_t entry_size = 0;
  std::uint64_t values_offset = 0;
  std::uint64_t values_size = 0;
  std::int64_t round = 0;
};

void append_to(const fs::path& file, std::span<const std::byte> bytes) {
  std::ofstream out(file, std::ios::binary | std::ios::app);
  if (out.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes)).flush()) return;
  throw sim::InternalError(
      fmt::format("manyrank cannot write its recording to {}: {}. Record fewer steps, or set "
                  "TMPDIR to a larger disk.",
                  file.parent_path().string(), std::strerror(errno)));
}

sim::Bytes read_from(const fs::path& file, std::uint64_t offset, std::uint64_t size) {
  sim::Bytes bytes(size);
  std::ifstream in(file, std::ios::binary);
  if (in.seekg(offset).read(reinterpret_cast<char*>(bytes.data()), size)) return bytes;
  throw sim::InternalError("manyrank cannot read its recording " + file.string());
}

fs::path index_path(const fs::path& folder, std::size_t number) {
  return folder / fmt::format("{}.index", number);
}

fs::path key_path(const fs::path& folder, std::size_t number) {
  return folder / fmt::format("{}.key", number);
}

}  // namespace

std::uint64_t digest_of(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

RankWriter::RankWriter(const fs::path& folder, int rank)
    : folder_(folder / std::to_string(rank)), rank_(rank) {
  std::error_code raced;  // with the other ranks; the next line fails if it is anything else
  fs::create_directories(folder, raced);
  if (!fs::create_directory(folder_)) {
    throw std::invalid_argument(
        fmt::format("{} already holds a recording of rank {}", folder.string(), rank_));
  }
}

std::int64_t RankWriter::append(const Entry& entry, std::int64_t round,
                                std::span<const std::byte> values) {
  const auto [found, is_new] = series_.try_emplace(entry.key, Series{series_.size()});
  Series& series = found->second;
  if (is_new) append_to(key_path(folder_, series.number), sim::wire::encode(entry.key));

  Key subject = entry.key;
  if (subject.phase == Phase::before) subject.phase = Phase::after;
  Stored& stored = last_values_[subject];
  const std::uint64_t digest = digest_of(values);
  if (digest != stored.digest || values.size() != stored.size) {
    append_to(folder_ / "log", values);
    stored = {digest, std::exchange(end_, end_ + values.size()), values.size()};
  }
  const sim::Bytes head = sim::wire::encode(entry);
  append_to(folder_ / "log", head);
  const Slot slot{std::exchange(end_, end_ + head.size()), head.size(), stored.offset, stored.size,
                  round};
  append_to(index_path(folder_, series.number), sim::wire::encode(slot));
  return series.steps++;
}

Recording::Recording(const fs::path& folder) {
  std::set<int> ranks;
  std::error_code missing;
  for (const auto& item : fs::directory_iterator(folder, missing)) {
    ranks.insert(std::stoi(item.path().filename()));
  }
  for (const int rank : ranks) {
    ranks_ = rank + 1;
    const fs::path own = folder / std::to_string(rank);
    for (std::size_t number = 0; fs::exists(index_path(own, number)); ++number) {
      const fs::path index = index_path(own, number);
      const fs::path named = key_path(own, number);
      const std::int64_t steps = fs::file_size(index) / sizeof(Slot);
      if (steps == 0) continue;
      const auto key = sim::wire::decode<Key>(read_from(named, 0, fs::file_size(named)));
      if (!holders_.contains(key)) keys_.push_back(key);
      holders_[key].push_back({rank, index, steps});
    }
  }
}

std::int64_t Recording::steps(const Key& key) const {
  const auto found = holders_.find(key);
  if (found == holders_.end()) return 0;
  return std::ranges::max(found->second, {}, &Holder::steps).steps;
}

std::int64_t Recording::common_steps(const Key& key) const {
  const auto found = holders_.find(key);
  if (found == holders_.end()) return 0;
  return std::ranges::min(found->second, {}, &Holder::steps).steps;
}

std::vector<Piece> Recording::pieces(const Key& key, std::int64_t step) const {
  std::vector<Piece> pieces;
  const auto found = holders_.find(key);
  if (found == holders_.end()) return pieces;
  for (const Holder& holder : found->second) {
    if (step >= holder.steps) continue;
    const fs::path log = holder.index.parent_path() / "log";
    const auto slot =
        sim::wire::decode<Slot>(read_from(holder.index, step * sizeof(Slot), sizeof(Slot)));
    pieces.push_back({sim::wire::decode<Entry>(read_from(log, slot.entry_offset, slot.entry_size)),
                      holder.rank, slot.round,
                      read_from(log, slot.values_offset, slot.values_size)});
  }
  return pieces;
}

}  // namespace manyrank::parity
