#pragma once

#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "manyrank/sim/engine.h"

namespace manyrank::sim {

// The contexts of a job: which rank each is, in what state, and the sites that it has defined.
class ContextTable {
 public:
  struct Record {
    int rank = -1;  // -1 for a process that is no rank, such as a launcher
    RankState state = RankState::running;
    int threads = 1;
    std::shared_ptr<AddressSpace> memory;
    std::vector<Site> sites{Site{}};
    SiteId last_site{};  // of its last transfer
    std::uint64_t checked_calls = 0;
    WorldId world{};
    std::optional<Test> test;  // if a test runner has started its process
  };

  // The first `launched` contexts are the ranks that the host starts itself.
  ContextTable(int launched, std::function<Site(const Site&)> source_line);

  ContextId add();
  // Change `rank`, `state` and `world` only through the three functions that follow.
  Record& operator[](ContextId id) { return records_.at(static_cast<std::size_t>(id)); }
  const Record& operator[](ContextId id) const { return records_.at(static_cast<std::size_t>(id)); }
  void identify(ContextId id, const Identify& self);
  void set_state(ContextId id, RankState state);
  void set_world(ContextId id, WorldId world);

  [[nodiscard]] std::size_t size() const { return records_.size(); }
  [[nodiscard]] auto ids() const {
    return std::views::iota(std::size_t{0}, size()) |
           std::views::transform([](std::size_t index) { return static_cast<ContextId>(index); });
  }
  [[nodiscard]] bool is_launched(ContextId id) const { return static_cast<int>(id) < launched_; }
  // If the host starts no rank itself, one may appear at any time.
  [[nodiscard]] bool admits_newcomers() const { return launched_ == 0; }
  [[nodiscard]] bool is_running_rank(ContextId id) const {
    return (*this)[id].rank >= 0 && (*this)[id].state == RankState::running;
  }
  [[nodiscard]] bool has_running_ranks(WorldId world) const {
    const auto index = static_cast<std::size_t>(world);
    return index < running_ranks_.size() && running_ranks_[index] != 0;
  }
  [[nodiscard]] std::optional<ContextId> find_rank(const std::string& world, int rank) const;

  // As the context has defined it, which in compiled code is an address.
  [[nodiscard]] const Site& raw_site(ContextId id, SiteId site) const {
    return (*this)[id].sites.at(static_cast<std::size_t>(site));
  }
  // As a source line. The first look-up of an address is slow, so these two are for findings.
  [[nodiscard]] const Site& site(ContextId id, SiteId site) const {
    const Site& raw = raw_site(id, site);
    return raw.code_offset == 0 ? raw : looked_up(raw);
  }
  [[nodiscard]] Site source_line(const Site& site) const {
    return site.code_offset == 0 ? site : looked_up(site);
  }

 private:
  void count_if_running(ContextId id, int change);
  [[nodiscard]] const Site& looked_up(const Site& site) const;

  int launched_;
  std::function<Site(const Site&)> look_up_;
  mutable std::map<Site, Site> source_lines_;
  std::vector<Record> records_;
  std::map<std::pair<std::string, int>, ContextId> by_world_and_rank_;
  std::vector<int> running_ranks_;  // by world
};

}  // namespace manyrank::sim
