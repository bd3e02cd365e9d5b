#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/context_table.h"

namespace manyrank::sim {

// The runs of a test to which a finding belongs. Ranks that run pytest themselves have one each.
struct TestTag {
  std::string id;
  std::set<std::uint64_t> runs;
  bool is_excused = false;  // in all of them

  void add(const Test& test, FindingKind kind);
};

// Which contexts share a verdict, and the verdicts. A context is in one world at a time. It starts
// in world 0, the command's own, and in a job that does not separate its worlds it stays there.
//
// The engine works for one world at a time, the current one. That world gets the findings that are
// made meanwhile, and its checks get the events.
class Worlds {
 public:
  static constexpr WorldId kCommand{};

  struct World {
    int number = 0;  // for the report; 0 until a rank has named it
    int size = 0;
    int missing_ranks = 0;
    std::set<ContextId> members;    // finished ones too; not kept for the command's world
    std::vector<Finding> verdict;   // that of the command's world is in the report
    TestTag test;                   // of the verdict
    std::optional<Test> last_test;  // of the last member to leave
    bool has_ended = false;
    bool is_overdue = false;  // it has failed, and its ranks have stalled since
  };

  Worlds(ContextTable& contexts, Report& report) : contexts_(contexts), report_(report) {}

  World& operator[](WorldId id) { return worlds_[static_cast<std::size_t>(id)]; }
  const World& operator[](WorldId id) const { return worlds_[static_cast<std::size_t>(id)]; }
  [[nodiscard]] auto ids() const {
    return std::views::iota(std::size_t{0}, worlds_.size()) |
           std::views::transform([](std::size_t index) { return static_cast<WorldId>(index); });
  }
  // Those that have not ended, the command's last.
  [[nodiscard]] std::vector<WorldId> open() const;
  [[nodiscard]] std::vector<ContextId> members(WorldId id) const;
  [[nodiscard]] int size_of(WorldId id) const {
    return id == kCommand ? report_.ranks : (*this)[id].size;
  }
  [[nodiscard]] bool has_failed(WorldId id) const { return !(*this)[id].verdict.empty(); }
  // Whether one of its members works for that run of a test.
  [[nodiscard]] bool serves(WorldId id, std::uint64_t run) const;
  // The finding that has ended the job or the context's world, if there is one.
  [[nodiscard]] const Finding* verdict_for(ContextId id) const;

  [[nodiscard]] WorldId current() const { return current_; }
  [[nodiscard]] bool is_current(ContextId id) const { return contexts_[id].world == current_; }
  void work_for(ContextId id) { current_ = contexts_[*(worker_ = id)].world; }
  void work_for(WorldId id) {
    current_ = id;
    worker_.reset();
  }
  // The test of the context for which the engine works, or else of the current world. May be null.
  [[nodiscard]] const Test* current_test() const;
  // For a finding that is made now, and names these ranks.
  [[nodiscard]] TestTag tag_for(FindingKind kind, const std::set<int>& ranks) const;

  void separate() { are_separate_ = true; }
  WorldId add();
  void move(ContextId id, WorldId world);
  // Takes the rank's place under that name, and returns the world in which the context belongs.
  WorldId enrol(ContextId id, const Identify& self);
  void give_up_name(ContextId id, const std::string& name);
  [[nodiscard]] bool has_name(ContextId id) const { return names_.contains(id); }

 private:
  // A store that outlives its ranks gives later ranks the same name again.
  struct Enrolment {
    WorldId world{};
    std::set<int> ranks;
  };

  WorldId world_for_new_name(ContextId id);

  ContextTable& contexts_;
  Report& report_;
  std::deque<World> worlds_{World()};
  std::map<std::string, std::vector<Enrolment>> enrolments_;
  std::map<ContextId, std::set<std::string>> names_;  // that it has not given up
  bool are_separate_ = false;
  WorldId current_{};
  std::optional<ContextId> worker_;
};

}  // namespace manyrank::sim
