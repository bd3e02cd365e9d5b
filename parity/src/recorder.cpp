#include "manyrank/parity/recorder.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "whole.h"

namespace manyrank::parity {

class Recorder::Impl {
 public:
  Impl(Errand errand, int rank)
      : errand_(std::move(errand)), rank_(rank), writer_(errand_.folder, rank) {
    if (!errand_.guide.empty()) guide_.emplace(errand_.guide);
  }

  bool record(const Entry& entry, std::span<std::byte> values) {
    const std::int64_t step = writer_.append(entry, round, values);
    if (!guide_ || entry.key.phase == Phase::recorded || entry.role == Role::bystander)
      return false;
    const std::vector<Piece> theirs = guide_->pieces(entry.key, step);
    if (errand_.rank_by_rank) return take_own(theirs, entry, values);
    return take_from_whole(theirs, entry, values);
  }

  [[nodiscard]] bool has_enough() const { return errand_.rounds != 0 && round >= errand_.rounds; }

  std::int64_t round = 0;

 private:
  bool take_own(const std::vector<Piece>& theirs, const Entry& entry,
                std::span<std::byte> values) const {
    const auto own = std::ranges::find(theirs, rank_, &Piece::rank);
    if (own == theirs.end() || own->entry.type != entry.type) return false;
    if (own->values.size() != values.size() || std::ranges::equal(own->values, values))
      return false;
    std::ranges::copy(own->values, values.begin());
    return true;
  }

  static bool take_from_whole(const std::vector<Piece>& theirs, const Entry& entry,
                              std::span<std::byte> values) {
    const std::vector<Piece> own{{.entry = entry, .values = {values.begin(), values.end()}}};
    const Placement place(own);
    if (!place.obstacle().empty() || entry.layout.term.count != 1) return false;
    const Whole whole = assemble(Placement(theirs, &place.shape()));
    if (!whole.obstacle.empty() || whole.shape != place.shape() || whole.type != entry.type) {
      return false;
    }
    const std::size_t width = size_of(entry.type);
    const auto offsets = place.offsets(0);
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] == Placement::kPadding) continue;
      const kernels::ElementBits bits = kernels::to_element(entry.type, whole.values[offsets[i]]);
      std::memcpy(&values[i * width], &bits, width);
    }
    return !std::ranges::equal(own.front().values, values);
  }

  Errand errand_;
  int rank_;
  RankWriter writer_;
  std::optional<Recording> guide_;
};

Recorder::Recorder(Errand errand, int rank)
    : impl_(std::make_unique<Impl>(std::move(errand), rank)) {}

Recorder::~Recorder() = default;

bool Recorder::record(const Entry& entry, std::span<std::byte> values) {
  return impl_->record(entry, values);
}

void Recorder::end_round() { ++impl_->round; }

bool Recorder::has_enough() const { return impl_->has_enough(); }

std::vector<std::uint64_t> digests_of(std::span<const std::byte> bytes, std::int64_t samples) {
  std::vector<std::uint64_t> digests(samples);
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const std::size_t size = bytes.size() / samples;
    digests[sample] = digest_of(bytes.subspan(sample * size, size));
  }
  return digests;
}

}  // namespace manyrank::parity
