#include "checks/serial_replay.h"

#include <algorithm>
#include <utility>

namespace manyrank::sim {
namespace {

// A receive that is posted for the end of the job would keep all later transfers in memory. One
// that this many have overtaken is given up on.
constexpr std::size_t kLongestLine = 4096;

}  // namespace

void SerialReplay::queue(TransferId transfer, int device) {
  Line& line = lines_[transfer.context][device];
  line.transfers.push(transfer);
  items_[transfer.context].add(transfer.ticket) = {.line = &line};
}

// Null if the transfer is first in line, or in none.
SerialReplay::Line* SerialReplay::line_behind(TransferId transfer) const {
  Item* const item = item_of(transfer);
  if (item == nullptr || item->line->transfers.front() == transfer) return nullptr;
  return item->line;
}

void SerialReplay::match(const std::shared_ptr<const Match>& match) {
  const std::size_t not_first = std::ranges::count_if(
      match->parties,
      [&](const Match::Party& party) { return line_behind(party.transfer) != nullptr; });
  if (not_first == 0) return;
  const auto meeting = std::make_shared<Meeting>(Meeting{match, not_first});
  for (const Match::Party& party : match->parties) {
    Item* const item = item_of(party.transfer);
    if (item == nullptr) continue;
    item->meetings.push_back(meeting);
    if (line_behind(party.transfer) == nullptr) suspect_.insert(item->line);
  }
}

void SerialReplay::finish(TransferId transfer) {
  Item* const item = item_of(transfer);
  if (item == nullptr) return;
  item->finished = true;
  advance(*item->line);
}

void SerialReplay::hold_meeting(Meeting& meeting) {
  meeting.done = true;
  for (const Match::Party& party : meeting.match->parties) {
    if (Item* const item = item_of(party.transfer); item != nullptr) stirred_.insert(item->line);
  }
}

void SerialReplay::advance(Line& line) {
  while (!line.transfers.empty()) {
    const Item& first = *item_of(line.transfers.front());
    const bool waits =
        !std::ranges::all_of(first.meetings, [](const auto& one) { return one->done; });
    if (waits) suspect_.insert(&line);
    const bool overtaken = !first.finished && line.transfers.size() > kLongestLine &&
                           item_of(line.transfers[kLongestLine])->finished;
    if ((waits || !first.finished) && !overtaken) return;
    items_[line.transfers.front().context].remove(line.transfers.front().ticket).meetings.clear();
    line.transfers.pop();
    if (line.transfers.empty()) return;
    for (const auto& meeting : item_of(line.transfers.front())->meetings) {
      if (--meeting->not_first == 0) hold_meeting(*meeting);
    }
  }
}

// A search in depth, with a stack of its own: ranks that are fibers have little.
bool SerialReplay::find_cycle(Line* start, Path& path) const {
  std::set<Line*> seen{start};
  std::vector<Path> branches;  // for each line on the path, what it still has to try
  const auto enter = [&](Line* line) {
    path.emplace_back(line, nullptr);
    Path& ways = branches.emplace_back();
    if (line->transfers.empty()) return;
    for (const auto& meeting : item_of(line->transfers.front())->meetings) {
      for (const Match::Party& party : meeting->match->parties) {
        Line* const next = meeting->done ? nullptr : line_behind(party.transfer);
        if (next != nullptr) ways.emplace_back(next, meeting.get());
      }
    }
  };
  for (enter(start); !path.empty();) {
    if (branches.back().empty()) {
      branches.pop_back();
      path.pop_back();
      continue;
    }
    const auto [next, meeting] = branches.back().back();
    branches.back().pop_back();
    path.back().second = meeting;
    if (next == start) return true;
    if (seen.insert(next).second) enter(next);
  }
  return false;
}

void SerialReplay::break_cycle(const Path& cycle) {
  Hazard hazard;
  for (const auto& [line, meeting] : cycle) {
    if (meeting->done) continue;
    for (std::size_t index = 0; index < meeting->match->parties.size(); ++index) {
      const bool is_later = line_behind(meeting->match->parties[index].transfer) != nullptr;
      hazard.emplace_back(Role{meeting->match, index}, is_later);
    }
    hold_meeting(*meeting);
  }
  std::ranges::stable_sort(hazard, {}, [](const auto& entry) { return entry.second; });
  hazards_.push_back(std::move(hazard));
}

std::vector<SerialReplay::Hazard> SerialReplay::take_hazards() {
  while (!stirred_.empty() || !suspect_.empty()) {
    if (!stirred_.empty()) {
      advance(*stirred_.extract(stirred_.begin()).value());
    } else if (Path cycle; find_cycle(suspect_.extract(suspect_.begin()).value(), cycle)) {
      break_cycle(cycle);
    }
  }
  return std::exchange(hazards_, {});
}

}  // namespace manyrank::sim
