#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "common/per_context.h"
#include "common/recycling.h"
#include "manyrank/sim/match.h"

namespace manyrank::sim {

// Replays the matches of a run as if each device ran one transfer at a time, in the order of
// submission. A match can happen once all its transfers are first in their lines. If the first ones
// wait for each other in a cycle, the run has relied on transfers overlapping.
class SerialReplay {
 public:
  // For each rank in a hazard: the call that it is stuck in, then the later one that others need.
  using Hazard = std::vector<std::pair<Role, bool>>;

  void queue(TransferId transfer, int device);
  void match(const std::shared_ptr<const Match>& match);
  void finish(TransferId transfer);
  // Those found since the last call.
  std::vector<Hazard> take_hazards();

 private:
  struct Meeting {
    std::shared_ptr<const Match> match;
    std::size_t not_first = 0;  // its parties that are not first in line
    bool done = false;
  };
  struct Line;
  struct Item {
    Line* line = nullptr;
    std::vector<std::shared_ptr<Meeting>> meetings;
    bool finished = false;
  };
  struct Line {
    Fifo<TransferId> transfers;
  };
  using Path = std::vector<std::pair<Line*, Meeting*>>;

  [[nodiscard]] Item* item_of(TransferId id) const { return items_[id.context].find(id.ticket); }
  [[nodiscard]] Line* line_behind(TransferId transfer) const;
  void hold_meeting(Meeting& meeting);
  void advance(Line& line);
  bool find_cycle(Line* start, Path& path) const;
  void break_cycle(const Path& cycle);

  PerContext<std::map<int, Line>> lines_;  // by device
  mutable PerContext<RecyclingMap<Ticket, Item>> items_;
  std::set<Line*> stirred_;
  std::set<Line*> suspect_;
  std::vector<Hazard> hazards_;
};

}  // namespace manyrank::sim
