#include "comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "hints.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::parity {
namespace {

// A gradient is in the noise if it could be wrong by this much of itself, and pass.
constexpr double kBlind = 0.5;
// Fewer elements than this can be multiples of others by chance.
constexpr std::size_t kFewestForPattern = 4;

// One tensor at one step, on both sides.
class TensorComparison {
 public:
  TensorComparison(const Pair& pair, const std::vector<Recording>& reruns, const Key& key,
                   std::int64_t step)
      : pair_(pair),
        key_(key),
        step_(step),
        pieces_(pair.run.pieces(key, step)),
        theirs_(assemble(pair.reference, key, step, pair.stacked)),
        placement_(pair.stacked ? Placement::stacked(pieces_) : Placement(pieces_, &theirs_.shape)),
        ours_(assemble(placement_)),
        tolerance_(Tolerance::for_sum(theirs_, pair.run.ranks())) {
    if (!is_possible()) return;
    if (key.phase == Phase::after) {
      before_ = assemble(pair.reference, {key.name, key.model}, step, pair.stacked).values;
      if (before_.size() == theirs_.values.size())
        tolerance_ = Tolerance::for_update(theirs_, before_);
    }
    difference_ = Difference::between(ours_.values, theirs_.values);
    if (is_initial() || (difference_.norm == 0 && key.phase != Phase::gradient)) return;
    for (const Recording& rerun : reruns) {
      const Whole other = assemble(rerun, key, step, pair.stacked);
      if (!other.obstacle.empty() || other.shape != theirs_.shape) continue;
      tolerance_.widen(Difference::between(other.values, theirs_.values));
      ++reruns_;
    }
  }
  TensorComparison(const TensorComparison&) = delete;
  TensorComparison& operator=(const TensorComparison&) = delete;

  [[nodiscard]] bool is_possible() const {
    return ours_.obstacle.empty() && theirs_.obstacle.empty() && ours_.shape == theirs_.shape;
  }
  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }
  [[nodiscard]] double used() const { return tolerance_.used_by(difference_); }
  [[nodiscard]] bool is_zero() const { return norm_of(theirs_.values) == 0; }
  [[nodiscard]] bool is_blind() const {
    return tolerance_.allowed().along > kBlind * norm_of(theirs_.values);
  }
  [[nodiscard]] bool is_lost() const {
    return std::ranges::none_of(theirs_.values,
                                [](double value) { return std::isfinite(value); }) &&
           !theirs_.values.empty();
  }

  // The view that is nearest to its limit, relative to the reference.
  [[nodiscard]] std::pair<double, double> relative() const {
    const Difference allowed = tolerance_.allowed();
    const bool by_element =
        difference_.largest * allowed.norm > difference_.norm * allowed.largest &&
        difference_.norm <= allowed.norm && used() > 1;
    const double scale = by_element ? largest_of(theirs_.values) : norm_of(theirs_.values);
    const double gap =
        (by_element ? difference_.largest : difference_.norm) / (scale == 0 ? 1 : scale);
    const bool has_ratio = used() > 0 && std::isfinite(used());
    return {gap, has_ratio ? gap / used() : allowed.norm / (scale == 0 ? 1 : scale)};
  }

  [[nodiscard]] Hint hint() const {
    const int ranks = pair_.run.ranks();
    if (before_.size() == theirs_.values.size()) {
      Hint update = find_update_pattern(ours_.values, theirs_.values, before_, ranks);
      if (!update.text.empty()) return update;
    }
    return find_pattern(key_, placement_, ours_.values, theirs_.values, tolerance_, ranks);
  }
  [[nodiscard]] bool is_split() const {
    return pieces_.front().count() < std::ssize(ours_.values) && !pair_.stacked;
  }

  // `others` tells of the tensors that differ in the same step.
  [[nodiscard]] Mismatch mismatch(const std::string& others) const {
    const Hint pattern = hint();
    Mismatch result{.key = key_, .step = step_, .reruns = reruns_};
    result.is_plain = is_initial() || ((pattern.is_scale || pattern.is_damage) &&
                                       ours_.values.size() >= kFewestForPattern);
    if (is_initial() && !pattern.is_damage) {
      result.finding = other_start();
      return result;
    }
    Circumstances around;
    if (!is_initial()) around = circumstances_of(pair_, key_, step_);
    if (around.excuse && key_.phase != Phase::after && !(pattern.is_scale && result.is_plain)) {
      result.is_plain = true;
      result.finding = *around.excuse;
    } else if (reruns_ == 0 && !result.is_plain) {
      result.finding =
          not_comparable(pieces_,
                         fmt::format("{} differs {}, but the reference's noise is unknown there: "
                                     "its perturbed reruns did not get that far",
                                     name_tensor(key_), name_step(key_, step_)),
                         "Take out checks in the script that a few roundings can fail.");
    } else {
      result.finding = describe(pattern.text.empty() ? around.remark : pattern.text, others);
    }
    return result;
  }

 private:
  [[nodiscard]] bool is_initial() const { return key_.phase == Phase::before && step_ == 0; }

  [[nodiscard]] sim::Finding other_start() const {
    const bool is_anonymous = pieces_.front().entry.role == Role::anonymous && is_split();
    if (is_anonymous) {
      return not_comparable(
          pieces_,
          fmt::format(
              "{} has no counterpart: the ranks' shards, end to end, are not the reference's",
              name_tensor(key_)),
          "Say how it is split, with manyrank.record(name, tensor, dim=...).");
    }
    return not_comparable(
        pieces_,
        fmt::format("the initial weights differ: {} starts with other values than on {}",
                    name_tensor(key_), pair_.reference_name),
        "Seed before building the model, and build all of it before splitting it; or load one "
        "checkpoint in both runs.");
  }

  [[nodiscard]] sim::Finding describe(const std::string& hint, const std::string& others) const {
    // A wrong scale may pass in each element alone, and must still name every rank that has it.
    const double limit = std::min(tolerance_.allowed().largest, difference_.largest / 4);
    sim::Explanation explanation;
    for (std::size_t piece = 0; piece < pieces_.size(); ++piece) {
      const auto offsets = placement_.offsets(piece);
      const auto wrong = std::ranges::find_if(offsets, [&](std::int64_t offset) {
        if (offset == Placement::kPadding) return false;
        return Difference::between({ours_.values[offset]}, {theirs_.values[offset]}).norm > limit;
      });
      if (wrong == offsets.end()) continue;
      const int digits = ours_.type == DataType::float64 ? 15 : 7;
      explanation.add(pieces_[piece].rank, pieces_[piece].entry.site,
                      fmt::format("{} is {:.{}g}, not {:.{}g}",
                                  pair_.stacked ? name_offset(wrong - offsets.begin(), {})
                                                : name_offset(*wrong, ours_.shape),
                                  ours_.values[*wrong], digits, theirs_.values[*wrong], digits));
    }
    const auto [gap, allowed] = relative();
    std::string advice = others.empty() ? "" : others + "\n  ";
    advice += hint.empty() ? std::string(where_to_look())
                           : "Hint: " + hint + (hint.ends_with('?') ? "" : ".");
    return explanation.finish(
        sim::FindingKind::parity_mismatch,
        fmt::format("{}, {} differs from that of {} by {:.3g}%; rounding explains {:.2g}%",
                    name_step(key_, step_), name_tensor(key_), pair_.reference_name, 100 * gap,
                    100 * allowed),
        advice);
  }

  [[nodiscard]] std::string_view where_to_look() const {
    if (key_.phase == Phase::after) return "Its gradient agrees, so look at the optimizer.";
    if (key_.phase == Phase::before)
      return "The last step agrees, so look at what changes it since.";
    return "The parameters agree up to here, so look at how this step weighs and reduces the "
           "ranks' losses. manyrank.record narrows it down.";
  }

  const Pair& pair_;
  Key key_;
  std::int64_t step_;
  std::vector<Piece> pieces_;
  Whole theirs_;
  Placement placement_;
  Whole ours_;
  Values before_;
  Tolerance tolerance_;
  Difference difference_;
  int reruns_ = 0;
};

class RunComparison {
 public:
  RunComparison(const Pair& pair, const std::vector<Recording>& reruns)
      : pair_(pair), reruns_(reruns) {}

  // Follows a series to its first failure, or to the earliest one so far.
  void follow(const Key& key) {
    const std::int64_t steps =
        std::min(pair_.run.common_steps(key), pair_.reference.common_steps(key));
    Tally& tally = tallies_[key.phase == Phase::before ? Phase::after : key.phase];
    tally.row.tensors += static_cast<int>(key.phase != Phase::before);
    bool seen = false;
    bool judged = false;
    for (std::int64_t step = 0; step < steps; ++step) {
      const Moment moment{pair_.reference.pieces(key, step).front().round, key.phase};
      if (!failures_.empty() && moment > first_) break;
      const TensorComparison compared(pair_, reruns_, key, step);
      if (!compared.is_possible() ||
          (compared.is_lost() && key.phase != Phase::gradient && compared.used() <= 1)) {
        doubt(compared, key, step);
        break;
      }
      const bool blind = key.phase == Phase::gradient && compared.is_blind();
      seen |= !compared.is_zero();
      judged |= !blind && !compared.is_zero();
      tally.row.steps = std::max(tally.row.steps, step + 1);
      if (!blind && compared.used() > tally.used) {
        tally.used = compared.used();
        std::tie(tally.row.difference, tally.row.tolerance) = compared.relative();
        tally.row.where = fmt::format("{} {}", key.name, name_step(key, step));
      }
      if (compared.used() <= 1) continue;
      if (failures_.empty() || moment < first_) failures_.clear();
      first_ = moment;
      failures_.emplace_back(key, step);
      break;
    }
    if (key.phase != Phase::gradient || !seen) return;
    ++gradients_;
    if (!judged) result_.in_the_noise.push_back(key.name);
  }

  Comparison conclude() {
    for (auto& [phase, tally] : tallies_) {
      tally.row.phase = phase;
      if (tally.row.tensors != 0) result_.rows.push_back(tally.row);
    }
    if (!failures_.empty()) result_.mismatch = first_mismatch();
    if (!result_.doubt && 2 * std::ssize(result_.in_the_noise) > gradients_) {
      result_.doubt = not_comparable(
          {},
          fmt::format(
              "the reference does not repeat itself: {} of its {} change by half between reruns",
              result_.in_the_noise.size(), sim::counted(gradients_, "gradient")),
          "Seed its data and whatever else is random, or use a wider type.");
    }
    return result_;
  }

 private:
  using Moment = std::pair<std::int64_t, Phase>;
  struct Tally {
    Row row;
    double used = 0;
  };

  void doubt(const TensorComparison& compared, const Key& key, std::int64_t step) {
    if (result_.doubt || compared.pieces().front().entry.role == Role::bystander) return;
    const std::string tensor = fmt::format("{} {}", name_tensor(key), name_step(key, step));
    result_.doubt =
        compared.is_possible()
            ? not_comparable(compared.pieces(), tensor + " is not finite, in both runs",
                             "Make the training stable on one device first.")
            : not_comparable(compared.pieces(), tensor + " has no counterpart of its shape",
                             "Give both runs the same global batches.");
  }

  [[nodiscard]] Mismatch first_mismatch() const {
    std::string others;
    if (failures_.size() > 1) {
      others = fmt::format(
          "In that step {} differ, from {} to {}.",
          sim::counted(failures_.size(), first_.second == Phase::gradient ? "gradient" : "tensor"),
          failures_.front().first.name, failures_.back().first.name);
    } else if (first_.second == Phase::gradient) {
      others = "No other gradient differs in that step.";
    }
    const auto& [key, step] = failures_.front();
    Mismatch mismatch = TensorComparison(pair_, reruns_, key, step).mismatch(others);
    mismatch.round = first_.first;
    mismatch.shards_are_scaled = std::ranges::any_of(failures_, [&](const auto& failure) {
      const TensorComparison compared(pair_, reruns_, failure.first, failure.second);
      return compared.is_split() && compared.hint().is_scale;
    });
    return mismatch;
  }

  const Pair& pair_;
  const std::vector<Recording>& reruns_;
  std::map<Phase, Tally> tallies_;
  std::vector<std::pair<Key, std::int64_t>> failures_;  // all at the moment first_
  Moment first_;
  std::int64_t gradients_ = 0;
  Comparison result_;
};

}  // namespace

Comparison compare(const Pair& pair, const Counterparts& counterparts,
                   const std::vector<Recording>& reruns) {
  RunComparison comparison(pair, reruns);
  for (const Key& key : pair.reference.keys()) {
    if (counterparts.has(key)) comparison.follow(key);
  }
  return comparison.conclude();
}

}  // namespace manyrank::parity
