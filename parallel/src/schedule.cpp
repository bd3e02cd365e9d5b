#include "manyrank/parallel/schedule.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "require.h"

namespace manyrank::parallel {
namespace {

using Pass = Action::Pass;

// A rank's forward and backward passes, each in order: `lead` forward ones, then one of each in
// turn.
std::vector<Action> alternate(int passes, int lead, const auto& nth) {
  std::vector<Action> row;
  lead = std::min(lead, passes);
  for (int i = 0; i < passes + lead; ++i) {
    if (i < passes) row.push_back(nth(Pass::forward, i));
    if (i >= lead) row.push_back(nth(Pass::backward, i - lead));
  }
  return row;
}

Table one_stage_each(int ranks, int microbatches, const auto& lead_of) {
  require(ranks > 0 && microbatches > 0, "a schedule needs at least 1 rank and 1 micro-batch, not ",
          ranks, " and ", microbatches);
  Table table;
  for (int rank = 0; rank < ranks; ++rank) {
    table.push_back(alternate(microbatches, lead_of(rank),
                              [&](Pass pass, int i) { return Action{pass, rank, i}; }));
  }
  return table;
}

}  // namespace

std::string to_string(Action action) {
  return c10::str(action.stage, action.pass == Pass::forward ? "F" : "B", action.microbatch);
}

Table gpipe(int ranks, int microbatches) {
  return one_stage_each(ranks, microbatches, [&](int /*rank*/) { return microbatches; });
}

Table one_f_one_b(int ranks, int microbatches) {
  return one_stage_each(ranks, microbatches, [&](int rank) { return ranks - 1 - rank; });
}

// Micro-batches go through a rank's stages in rounds of `ranks`.
Table interleaved_1f1b(int ranks, int microbatches, int stages_per_rank) {
  require(ranks > 0 && stages_per_rank > 0, "a schedule needs at least 1 rank and 1 stage on each");
  require(microbatches > 0 && microbatches % ranks == 0,
          "interleaved 1F1B needs a multiple of its ", ranks, " ranks in micro-batches, not ",
          microbatches);
  Table table;
  for (int rank = 0; rank < ranks; ++rank) {
    const int lead = 2 * (ranks - 1 - rank) + (stages_per_rank - 1) * ranks;
    table.push_back(alternate(microbatches * stages_per_rank, lead, [&](Pass pass, int i) {
      const int turn = i / ranks % stages_per_rank;
      const int own = pass == Pass::forward ? turn : stages_per_rank - 1 - turn;
      return Action{pass, own * ranks + rank, i / (ranks * stages_per_rank) * ranks + i % ranks};
    }));
  }
  return table;
}

Table parse_table(std::string_view text) {
  Table table;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    std::vector<Action> row;
    std::istringstream words(line.substr(0, line.find('#')));
    for (std::string word; words >> word;) {
      Action action;
      char pass = 0;
      std::istringstream(word) >> action.stage >> pass >> action.microbatch;
      action.pass = pass == 'F' ? Pass::forward : Pass::backward;
      require(to_string(action) == word, "rank ", table.size(), " has '", word,
              "', which is no action: write a stage, F or B, and a micro-batch, as in 1F3");
      row.push_back(action);
    }
    if (!row.empty()) table.push_back(std::move(row));
  }
  return table;
}

Schedule::Schedule(const Table& table) : ranks_(static_cast<int>(table.size())) {
  find_owners(table);
  lay_out_ticks(table);
}

std::optional<Action> Schedule::consumer_of(Action action) const {
  action.stage += action.pass == Pass::forward ? 1 : -1;
  return action.stage >= 0 && action.stage < stages() ? std::optional(action) : std::nullopt;
}

void Schedule::find_owners(const Table& table) {
  require(!table.empty(), "the schedule has no ranks");
  int total = 0;
  for (const auto& row : table) total += static_cast<int>(row.size());
  std::set<Action> listed;
  for (int rank = 0; rank < ranks_; ++rank) {
    require(!table[rank].empty(), "rank ", rank, " has no actions");
    for (const Action action : table[rank]) {
      const std::string name = c10::str("action ", to_string(action), " of rank ", rank);
      require(std::min(action.stage, action.microbatch) >= 0 &&
                  std::max(action.stage, action.microbatch) < total,
              name, " is out of range");
      require(listed.insert(action).second, name, " is in the schedule twice");
      owners_.resize(std::max(stages(), action.stage + 1), -1);
      const int owner = std::exchange(owners_[action.stage], rank);
      require(owner == -1 || owner == rank, name, " is for a stage that rank ", owner, " runs");
      microbatches_ = std::max(microbatches_, action.microbatch + 1);
    }
  }
  for (int stage = 0; stage < stages(); ++stage) {
    for (int microbatch = 0; microbatch < microbatches_; ++microbatch) {
      for (const Action action :
           {Action{Pass::forward, stage, microbatch}, Action{Pass::backward, stage, microbatch}}) {
        require(listed.contains(action), "action ", to_string(action),
                " is missing from the schedule");
      }
    }
  }
}

void Schedule::lay_out_ticks(const Table& table) {
  // A micro-batch goes forward through all stages and back again, so each action needs just one.
  const auto need_of = [&](Action action) -> std::optional<Action> {
    if (action.pass == Pass::forward && action.stage == 0) return std::nullopt;
    if (action.pass == Pass::forward)
      return Action{action.pass, action.stage - 1, action.microbatch};
    if (action.stage + 1 == stages()) return Action{Pass::forward, action.stage, action.microbatch};
    return Action{action.pass, action.stage + 1, action.microbatch};
  };
  std::set<Action> done;
  std::vector<std::size_t> next(ranks_);
  while (std::ssize(done) < 2 * stages() * microbatches_) {
    Tick tick(ranks_);
    std::string waits;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (next[rank] == table[rank].size()) continue;
      const Action action = table[rank][next[rank]];
      if (const auto need = need_of(action); need && !done.contains(*need)) {
        waits += c10::str("; action ", to_string(action), " of rank ", rank, " waits for ",
                          to_string(*need));
      } else {
        tick[rank] = action;
        ++next[rank];
      }
    }
    const std::size_t before = done.size();
    for (const std::optional<Action>& action : tick) {
      if (action) done.insert(*action);
    }
    require(done.size() > before, "the schedule cannot finish", waits);
    ticks_.push_back(std::move(tick));
  }
}

}  // namespace manyrank::parallel
