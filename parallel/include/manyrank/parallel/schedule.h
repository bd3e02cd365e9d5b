#pragma once

// A pipeline schedule is a table: for each rank, what it computes, in order. Transfers follow.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace manyrank::parallel {

struct Action {
  enum class Pass : std::uint8_t { forward, backward };

  Pass pass{};
  int stage = 0;
  int microbatch = 0;

  auto operator<=>(const Action&) const = default;
};

// As the table is written: "1F3" is stage 1's forward pass of micro-batch 3.
std::string to_string(Action action);

using Table = std::vector<std::vector<Action>>;

// These throw std::invalid_argument, as does everything here that is given nonsense.

// All forward passes, then all backward passes.
Table gpipe(int ranks, int microbatches);
// A backward pass as soon as there can be one, so a rank holds at most `ranks` micro-batches.
Table one_f_one_b(int ranks, int microbatches);
// The same with several stages on each rank, dealt in turn, which shrinks the bubble.
Table interleaved_1f1b(int ranks, int microbatches, int stages_per_rank);
// A line for each rank, such as "0F0 0F1 0B0 0B1". Empty lines and what follows '#' are skipped.
Table parse_table(std::string_view text);

// A table that is known to run to its end.
class Schedule {
 public:
  // Each rank's action at one moment. It needs only what earlier ticks have computed.
  using Tick = std::vector<std::optional<Action>>;

  // The error names the action at fault: one that is missing, repeated, out of range or on two
  // ranks, or that waits for one that can never come.
  explicit Schedule(const Table& table);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int stages() const { return static_cast<int>(owners_.size()); }
  [[nodiscard]] int microbatches() const { return microbatches_; }
  [[nodiscard]] int rank_of(int stage) const { return owners_.at(stage); }
  [[nodiscard]] const std::vector<Tick>& ticks() const { return ticks_; }
  // The action of another stage that takes this one's result, if there is one.
  [[nodiscard]] std::optional<Action> consumer_of(Action action) const;

 private:
  void find_owners(const Table& table);
  void lay_out_ticks(const Table& table);

  int ranks_;
  int microbatches_ = 0;
  std::vector<int> owners_;
  std::vector<Tick> ticks_;
};

}  // namespace manyrank::parallel
