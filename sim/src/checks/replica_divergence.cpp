// Finds copies of a parameter, a buffer or a setting that differ between ranks, and names the
// first.

#include <fmt/format.h>

#include <set>
#include <unordered_map>

#include "checks/replica_findings.h"
#include "checks/replica_track.h"

namespace manyrank::sim {
namespace {

class ReplicaDivergenceCheck final : public TrainingCheck {
 public:
  using TrainingCheck::TrainingCheck;

 private:
  struct Enrolment {
    ReplicaTrack* track;
    std::size_t place;
  };
  using Pairings = std::map<Trainer, training::Pairing>;
  struct World {
    std::map<std::string, ReplicaTrack> tracks;
    std::map<Trainer, std::unordered_map<std::uint64_t, Enrolment>>
        enrolments;  // by the subject's id
    std::map<std::pair<std::string, training::Digest>, Pairings> pairings;
  };

  void take(const Trainer& trainer, const Bytes& note) override {
    World& world = worlds_[trainer.world];
    auto& [lasting_trainer, enrolments] = *world.enrolments.try_emplace(trainer).first;
    if (auto given = training::note_as<training::Look>(note)) {
      const auto look = std::make_shared<const training::Look>(std::move(*given));
      const int size = size_of(trainer.world);
      for (const training::Reading& reading : look->readings) {
        const auto enrolment = enrolments.find(reading.subject);
        if (enrolment == enrolments.end()) continue;
        enrolment->second.track->add(enrolment->second.place, look, reading);
        enrolment->second.track->compare(size);
      }
    } else if (const auto subject = training::note_as<training::Subject>(note)) {
      ReplicaTrack& track = world.tracks[subject->key];
      enrolments[subject->id] = {&track, track.enrol(lasting_trainer, *subject)};
    } else if (const auto pairing = training::note_as<training::Pairing>(note)) {
      world.pairings[{pairing->key, pairing->replicas}][trainer] = *pairing;
    }
  }

  void judge() override {
    for (auto& [name, world] : worlds_) {
      // Tensors that are wrongly paired go on to differ.
      const auto are_mixed_up = [&](const auto& one) { return compare_names(one.second); };
      if (std::ranges::any_of(world.pairings, are_mixed_up)) continue;
      for (auto& [key, track] : world.tracks) track.compare(/*world_size=*/0);
      name_first(divergences_in(world));
    }
  }

  // Those that were not meant.
  [[nodiscard]] std::vector<const Divergence*> divergences_in(const World& world) const {
    std::set<std::pair<int, int>> distinct;
    for (const auto& [key, track] : world.tracks) {
      distinct.insert(track.distinct_starts().begin(), track.distinct_starts().end());
    }
    // A rank that has failed ends early, and in the middle of a step.
    const bool has_failed = job_.has_verdict() || findings().has_errors();
    std::vector<const Divergence*> found;
    std::size_t stepped = 0;
    std::size_t averaged = 0;
    for (const auto& [key, track] : world.tracks) {
      for (const Divergence* one : track.divergences()) {
        const Sighting& first = one->sightings.front();
        const bool has_shards = std::ranges::any_of(one->sightings, [&](const Sighting& other) {
          return distinct.contains({first.trainer->rank, other.trainer->rank}) &&
                 other.reading->gradient != first.reading->gradient;
        });
        if ((one->needs_distinct_shards && !has_shards) || (has_failed && is_at_end(*one)))
          continue;
        if (one->needs_one_writer && !has_one_writer(*one)) continue;
        if (first.look->occasion == training::Occasion::step) {
          ++stepped;
          averaged += one->is_meant ? 1 : 0;
        }
        if (!one->is_meant) found.push_back(one);
      }
    }
    // Ranks that average most of a model now and then may keep the rest for themselves.
    if (averaged != 0 && 2 * averaged >= stepped) found.clear();
    return found;
  }

  [[nodiscard]] bool has_one_writer(const Divergence& divergence) const {
    const auto writer = [&](const Sighting& one) {
      return job_.contexts.site(one.trainer->context, one.reading->written_at);
    };
    const Site first = writer(divergence.sightings.front());
    return first.known() && std::ranges::all_of(divergence.sightings, [&](const Sighting& one) {
             return writer(one) == first;
           });
  }

  static bool is_at_end(const Divergence& divergence) {
    return std::ranges::any_of(divergence.sightings, [](const Sighting& one) {
      return one.look->occasion == training::Occasion::end;
    });
  }

  // A look at a step tells more than the others do, so it comes first.
  static auto order_of(const Divergence* divergence) {
    auto occasion = training::Occasion::end;
    std::uint64_t passes = 0;
    for (const Sighting& one : divergence->sightings) {
      occasion = std::min(occasion, one.look->occasion);
      passes = std::max(passes, one.look->passes);
    }
    const Sighting& first = divergence->sightings.front();
    return std::tuple(occasion, passes, first.subject->kind != training::Kind::loss_scaler,
                      divergence->cause, first.trainer->rank, first.subject->id);
  }

  void name_first(const std::vector<const Divergence*>& found) {
    if (found.empty()) return;
    const Divergence& first = *std::ranges::min(found, {}, &order_of);
    using enum Divergence::Cause;
    std::set<std::string> others;
    if (first.cause != skipped && first.cause != fewer_steps && first.cause != setting) {
      for (const Divergence* one : found) others.insert(one->sightings.front().subject->name);
      others.erase(first.sightings.front().subject->name);
    }
    warn(remark_on(first, others.size(), job_.contexts));
  }

  // True if it has warned. Names that no other rank has may be the same tensors in another wrapper.
  bool compare_names(const Pairings& pairings) {
    const std::vector<std::string>& names = pairings.begin()->second.names;
    const std::set<std::string> known(names.begin(), names.end());
    std::size_t place = names.size();
    for (const auto& [trainer, pairing] : pairings) {
      for (std::size_t at = 0; at < std::min(place, pairing.names.size()); ++at) {
        if (pairing.names[at] != names[at] && known.contains(pairing.names[at])) place = at;
      }
    }
    if (place == names.size()) return false;
    Remark remark{FindingKind::replica_divergence,
                  "DDP pairs tensors of different names, since it goes by their order",
                  {},
                  "Register parameters, buffers and modules in one order on all ranks. The order "
                  "of a set\n  of strings differs from process to process, so sort it."};
    for (const auto& [trainer, pairing] : pairings) {
      if (place >= pairing.names.size()) continue;
      remark.rows.push_back(
          row(trainer, pairing.site,
              fmt::format("its tensor {} is {}", place + 1, pairing.names[place])));
    }
    warn(std::move(remark));
    return true;
  }

  std::map<std::string, World> worlds_;
};

}  // namespace

std::unique_ptr<Check> make_replica_divergence_check(const CheckSetup& setup) {
  return std::make_unique<ReplicaDivergenceCheck>(setup);
}

}  // namespace manyrank::sim
