#include "manyrank/parity/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "comparison.h"
#include "difference.h"
#include "replicas.h"

namespace manyrank::parity {
namespace {

namespace fs = std::filesystem;

constexpr int kFirstReruns = 2;
constexpr int kRerunsToConfirm = 8;

bool has_steps(const Recording& recording) {
  return std::ranges::count(recording.keys(), Phase::gradient, &Key::phase) != 0;
}

bool has_exit(const Recording& recording) {
  return std::ranges::count(recording.keys(), Phase::exit, &Key::phase) != 0;
}

bool has_gradients(const Recording& recording) {
  return std::ranges::any_of(recording.keys(), [&](const Key& key) {
    for (std::int64_t step = 0; key.phase == Phase::gradient && step < recording.steps(key);
         ++step) {
      const auto is_missing = [](const Piece& one) { return one.entry.is_missing; };
      if (!std::ranges::all_of(recording.pieces(key, step), is_missing)) return true;
    }
    return false;
  });
}

// The optimizer steps that a recording spans.
std::int64_t rounds_of(const Recording& recording) {
  std::int64_t rounds = 0;
  for (const Key& key : recording.keys()) {
    rounds = std::max(rounds, recording.pieces(key, recording.steps(key) - 1).back().round + 1);
  }
  return rounds;
}

// The elements of the model's parameters, trained or not.
std::int64_t parameters_of(const Recording& recording, bool stacked) {
  std::int64_t count = 0;
  for (const Key& key : recording.keys()) {
    const bool is_unnamed =
        key.phase == Phase::gradient && recording.steps(in_phase(key, Phase::start)) == 0;
    if (!key.detail.empty() || (key.phase != Phase::start && !is_unnamed)) continue;
    const std::vector<Piece> pieces = recording.pieces(key, 0);
    count += count_of((stacked ? Placement::stacked(pieces) : Placement(pieces)).shape());
  }
  return count;
}

std::optional<Divergence> first_divergence(const Recording& run, const Counterparts& counterparts) {
  const auto wanted = [&](const Key& key) { return counterparts.are_replicas(key); };
  std::optional<Divergence> found = find_divergence(run, wanted);
  if (!found) return found;
  std::optional<Divergence> missed = find_missed_step(run, wanted);
  if (missed && missed->round <= found->round) return missed;
  if (const auto steps = find_reunion(run, *found)) {
    found->finding = not_comparable(
        run.pieces(found->key, found->step),
        fmt::format("the replicas take steps of their own from step {} on, and are made equal "
                    "again after step {}, as by local SGD; one device does nothing like it",
                    found->step + 1, *steps),
        "If that is meant, compare with --against gloo.");
  }
  return found;
}

class ParityCheck {
 public:
  ParityCheck(const fs::path& run, const fs::path& scratch, const Reference& reference,
              bool cut_short)
      : folder_(run), scratch_(scratch), reference_(reference), cut_short_(cut_short), run_(run) {}

  Verdict run() {
    verdict_.reference = reference_.name;
    if (!has_gradients(run_)) return without_gradients();
    const std::string failure = reference_.has_run ? reference_.failure : launch(0, 0);
    const Recording theirs(scratch_ / "0");
    const Pair pair{run_, theirs, reference_.name, reference_.rank_by_rank,
                    reference_.has_ranks_data};
    const Counterparts counterparts(pair);
    const std::optional<Divergence> divergence = first_divergence(run_, counterparts);

    Comparison comparison;
    if (has_steps(theirs) && !counterparts.models_differ()) {
      comparison = compare_with_reruns(pair, counterparts, divergence.has_value());
    }
    take_figures(comparison, theirs);
    if (divergence) verdict_.findings.push_back(divergence->finding);
    if (comparison.mismatch) {
      add(*comparison.mismatch, divergence);
      return verdict_;
    }
    std::optional<sim::Finding> doubt = counterparts.complaint();
    if (!doubt) doubt = compare_lengths(pair, counterparts);
    if (doubt && !failure.empty()) {
      doubt = not_comparable({}, fmt::format("the run on {} failed: {}", reference_.name, failure),
                             "Make the program run there, with --reference 'ARGS' if it needs "
                             "other arguments, or on more ranks with --reference-ranks.");
    }
    if (!doubt) doubt = comparison.doubt;
    if (!doubt && !failure.empty() && has_exit(run_) && !has_exit(theirs)) {
      verdict_.rests_on.emplace_back(
          "The reference failed after its last step, so the parameters were not compared at exit.");
    }
    if (doubt && !cut_short_ && !divergence) verdict_.findings.push_back(*doubt);
    return verdict_;
  }

 private:
  std::string launch(int rerun, std::int64_t rounds) {
    const fs::path folder = scratch_ / std::to_string(rerun);
    fs::remove_all(folder);
    verdict_.reruns = std::max(verdict_.reruns, rerun);
    return reference_.run({folder, folder_, reference_.rank_by_rank, rerun, rounds});
  }

  void take_figures(const Comparison& comparison, const Recording& theirs) {
    verdict_.rows = comparison.rows;
    verdict_.series = comparison.series;
    verdict_.in_the_noise = comparison.in_the_noise;
    verdict_.rests_on = comparison.rests_on;
    verdict_.compared_parameters = comparison.compared_parameters;
    verdict_.model_parameters = parameters_of(theirs, reference_.rank_by_rank);
  }

  Verdict without_gradients() {
    if (cut_short_) return verdict_;
    if (has_steps(run_)) {
      const auto key = std::ranges::find(run_.keys(), Phase::gradient, &Key::phase);
      verdict_.findings.push_back(not_comparable(
          run_.pieces(*key, 0),
          "no gradient was compared: none of the tensors that the optimizer holds has got one",
          "Build the optimizer from the parameters that the model computes with, after the model "
          "is sharded."));
      return verdict_;
    }
    if (auto divergence = find_divergence(run_, [](const Key&) { return true; })) {
      verdict_.findings.push_back(divergence->finding);
    }
    verdict_.findings.push_back(not_comparable(
        {}, "the program made no optimizer step, so there are no gradients to compare",
        "Train for at least one step, with a torch.optim optimizer."));
    return verdict_;
  }

  Comparison compare_with_reruns(const Pair& pair, const Counterparts& counterparts,
                                 bool has_failed) {
    std::vector<Recording> reruns;
    const auto rerun = [&](std::int64_t rounds) {
      const int number = static_cast<int>(reruns.size()) + 1;
      launch(number, rounds);
      reruns.emplace_back(scratch_ / std::to_string(number));
    };
    // A rerun can only widen a tolerance, so what passes without it needs none.
    while (std::ssize(reruns) < kFirstReruns) {
      if (reference_.spares_reruns) {
        if (auto agreement = compare_if_passing(pair, counterparts, reruns)) return *agreement;
      }
      rerun(rounds_of(pair.reference));
    }
    Comparison comparison = compare(pair, counterparts, reruns);
    // Each turn reaches twice as far as the suspect, which may be cleared and give way to a later.
    for (std::int64_t reach = 0; comparison.mismatch && !has_failed && reference_.confirms;) {
      const Mismatch suspect = *comparison.mismatch;
      if (suspect.is_plain || suspect.round < reach) break;
      reach = std::min(2 * suspect.round + 1, rounds_of(pair.reference));
      reruns.erase(reruns.begin() + kFirstReruns, reruns.end());
      while (std::ssize(reruns) < kRerunsToConfirm) rerun(reach);
      comparison = compare(pair, counterparts, reruns);
    }
    return comparison;
  }

  void add(const Mismatch& mismatch, const std::optional<Divergence>& divergence) {
    std::vector<sim::Finding>& findings = verdict_.findings;
    verdict_.first_mismatch = {mismatch.key, mismatch.iteration, mismatch.difference};
    if (!divergence) return findings.push_back(mismatch.finding);
    const auto moment = [](const auto& at) {
      return Moment(at.key.phase == Phase::exit ? at.round : at.step, at.key.phase);
    };
    const Moment ours = moment(mismatch);
    const Moment theirs = moment(*divergence);
    // Ranks that scale by their own numbers part their replicas too, but the ratios say more.
    if (mismatch.finding.kind == sim::FindingKind::not_comparable) {
      if (theirs != Moment(0, Phase::before)) findings.push_back(mismatch.finding);
    } else if (ours < theirs || (ours == theirs && mismatch.shards_are_scaled)) {
      findings.insert(findings.begin(), mismatch.finding);
    }
  }

  const fs::path& folder_;
  const fs::path& scratch_;
  const Reference& reference_;
  bool cut_short_;
  Recording run_;
  Verdict verdict_;
};

}  // namespace

Verdict check(const fs::path& run, const fs::path& scratch, const Reference& reference,
              bool cut_short) {
  return ParityCheck(run, scratch, reference, cut_short).run();
}

Verdict check_replicas(const fs::path& run, const fs::path& like, const fs::path& reference) {
  std::error_code absent;
  fs::copy_file(like / InferredLayouts::kOwnFile, run / InferredLayouts::kOwnFile,
                fs::copy_options::overwrite_existing, absent);
  const Recording ours(run);
  const Recording theirs(reference);
  const Pair pair{ours, theirs, "the reference"};
  Verdict verdict;
  if (const auto divergence = first_divergence(ours, Counterparts(pair))) {
    verdict.findings.push_back(divergence->finding);
  }
  return verdict;
}

double largest_gap(const fs::path& run, const fs::path& reference) {
  const Recording ours(run);
  const Recording theirs(reference);
  const Pair pair{ours, theirs, "the reference"};
  const Counterparts counterparts(pair);
  for (const auto& doubt : {counterparts.complaint(), compare_lengths(pair, counterparts)}) {
    if (doubt) throw std::invalid_argument(doubt->message);
  }
  if (!has_steps(ours)) throw std::invalid_argument(run.string() + " holds no optimizer step");
  double gap = 0;
  for (const Key& key : ours.keys()) {
    for (std::int64_t step = 0; key.phase == Phase::after && step < ours.steps(key); ++step) {
      const Whole expected = assemble(theirs, key, step, false);
      const Whole found = assemble(ours, key, step, false, &expected.shape);
      if (found.shape != expected.shape) throw std::invalid_argument(key.name + " changes shape");
      gap = std::max(gap, Difference::between(found.values, expected.values).largest);
    }
  }
  return gap;
}

}  // namespace manyrank::parity
