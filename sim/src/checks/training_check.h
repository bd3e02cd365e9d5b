#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "checks/check.h"
#include "manyrank/sim/training.h"

namespace manyrank::sim {

// A rank of one world. A process that joins a second world is a second trainer.
struct Trainer {
  std::string world;
  int rank = 0;
  ContextId context{};

  auto operator<=>(const Trainer&) const = default;
};

// A check of what the ranks of each world say of their training. It judges when the world ends,
// since only then is it known that a difference was not meant.
class TrainingCheck : public Check {
 public:
  using Check::Check;
  using Check::on;

  void on(const event::Identified& event) final {
    if (event.self.size < 2) {
      trainers_.erase(event.context);
      return;
    }
    trainers_[event.context] = {event.self.world, event.self.rank, event.context};
    sizes_[event.self.world] = event.self.size;
  }

  void on(const event::TrainingNoted& event) final {
    const auto found = trainers_.find(event.context);
    if (found != trainers_.end() && !has_fault_) take(found->second, event.note);
  }

  // What follows a fault on demand is not in step any more.
  void on(const event::FaultFired& /*event*/) final { has_fault_ = true; }

  void on(const event::WorldEnded& /*event*/) final {
    if (!std::exchange(has_judged_, true)) judge();
  }

 protected:
  virtual void take(const Trainer& trainer, const Bytes& note) = 0;
  virtual void judge() = 0;

  [[nodiscard]] int size_of(const std::string& world) const { return sizes_.at(world); }
  [[nodiscard]] Remark::Row row(const Trainer& trainer, SiteId site, std::string what) const {
    return {trainer.rank, job_.contexts.site(trainer.context, site), std::move(what)};
  }
  void warn(Remark remark) {
    findings().classify_even_if_closed(std::move(remark), Severity::warning);
  }

 private:
  std::map<ContextId, Trainer> trainers_;
  std::map<std::string, int> sizes_;
  bool has_fault_ = false;
  bool has_judged_ = false;
};

// Sorts items into classes by a digest, in the order of their first items. Those with an unknown
// digest are left out.
template <typename Item, typename Key>
std::vector<std::vector<Item>> classes_by(const std::vector<Item>& items, const Key& key) {
  std::vector<std::vector<Item>> classes;
  std::map<training::Digest, std::size_t> places;
  for (const Item& item : items) {
    const training::Digest digest = key(item);
    if (digest == training::kUnknown) continue;
    const auto [place, is_new] = places.try_emplace(digest, classes.size());
    if (is_new) classes.emplace_back();
    classes[place->second].push_back(item);
  }
  return classes;
}

// The first and the latest passes of each group of data-parallel ranks.
class PassLog {
 public:
  struct Entry {
    const Trainer* trainer;
    const training::Pass* pass;
  };
  // The passes with one number, from 1, by rank.
  using Rounds = std::map<std::uint64_t, std::vector<Entry>>;

  void add(const Trainer& trainer, const training::Pass& pass) {
    for (const training::Digest peers : pass.peers) {
      Passes& passes = groups_[{trainer.world, peers}][trainer];
      const std::uint64_t number = passes.empty() ? 1 : passes.rbegin()->first + 1;
      passes.emplace(number, pass);
      if (number > 2 * kKept) passes.erase(number - kKept);
    }
  }

  [[nodiscard]] bool are_peers(const Trainer& one, const Trainer& other) const {
    return std::ranges::any_of(groups_, [&](const auto& group) {
      return group.second.contains(one) && group.second.contains(other);
    });
  }

  // For each group, the rounds that all of its ranks have finished.
  [[nodiscard]] std::vector<Rounds> groups() const {
    std::vector<Rounds> all;
    for (const auto& [key, ranks] : groups_) {
      Rounds& rounds = all.emplace_back();
      for (const auto& [trainer, passes] : ranks) {
        for (const auto& [number, pass] : passes) rounds[number].push_back({&trainer, &pass});
      }
      const std::size_t size = std::max<std::size_t>(ranks.size(), 2);
      std::erase_if(rounds, [&](const auto& round) { return round.second.size() != size; });
    }
    return all;
  }

 private:
  static constexpr std::uint64_t kKept = 32;  // at each end
  using Passes = std::map<std::uint64_t, training::Pass>;

  std::map<std::pair<std::string, training::Digest>, std::map<Trainer, Passes>> groups_;
};

}  // namespace manyrank::sim
