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

// The optimizer steps that a recording spans.
std::int64_t rounds_of(const Recording& recording) {
  std::int64_t rounds = 0;
  for (const Key& key : recording.keys()) {
    rounds = std::max(rounds, recording.pieces(key, recording.steps(key) - 1).back().round + 1);
  }
  return rounds;
}

class ParityCheck {
 public:
  ParityCheck(const fs::path& run, const fs::path& scratch, const Reference& reference,
              bool cut_short)
      : folder_(run), scratch_(scratch), reference_(reference), cut_short_(cut_short), run_(run) {}

  Verdict run() {
    verdict_.reference = reference_.name;
    if (!has_steps(run_)) return without_steps();
    const std::string failure = launch(0, 0);
    const Recording theirs(scratch_ / "0");
    const Pair pair{run_, theirs, reference_.name, reference_.rank_by_rank};
    const Counterparts counterparts(pair);
    const auto divergence =
        find_divergence(run_, [&](const Key& key) { return counterparts.are_replicas(key); });

    Comparison comparison;
    if (has_steps(theirs) && !counterparts.models_differ()) {
      comparison = compare_with_reruns(pair, counterparts, divergence.has_value());
    }
    verdict_.rows = comparison.rows;
    verdict_.in_the_noise = comparison.in_the_noise;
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
                             "other arguments.");
    }
    if (!doubt) doubt = comparison.doubt;
    if (doubt && !cut_short_) verdict_.findings.push_back(*doubt);
    return verdict_;
  }

 private:
  std::string launch(int rerun, std::int64_t rounds) {
    const fs::path folder = scratch_ / std::to_string(rerun);
    fs::remove_all(folder);
    verdict_.reruns = std::max(verdict_.reruns, rerun);
    return reference_.run({folder, folder_, reference_.rank_by_rank, rerun, rounds});
  }

  Verdict without_steps() {
    if (cut_short_) return verdict_;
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
    const auto rerun_up_to = [&](int count, std::int64_t rounds) {
      reruns.erase(reruns.begin() + std::min<int>(std::ssize(reruns), kFirstReruns), reruns.end());
      while (std::ssize(reruns) < count) {
        const int number = static_cast<int>(reruns.size()) + 1;
        launch(number, rounds);
        reruns.emplace_back(scratch_ / std::to_string(number));
      }
      return compare(pair, counterparts, reruns);
    };
    Comparison comparison = rerun_up_to(kFirstReruns, rounds_of(pair.reference));
    // Each turn reaches twice as far as the suspect, which may be cleared and give way to a later.
    for (std::int64_t reach = 0; comparison.mismatch && !has_failed;) {
      const Mismatch suspect = *comparison.mismatch;
      if (suspect.is_plain || suspect.round < reach) break;
      reach = std::min(2 * suspect.round + 1, rounds_of(pair.reference));
      comparison = rerun_up_to(kRerunsToConfirm, reach);
    }
    return comparison;
  }

  void add(const Mismatch& mismatch, const std::optional<Divergence>& divergence) {
    std::vector<sim::Finding>& findings = verdict_.findings;
    if (!divergence) return findings.push_back(mismatch.finding);
    const std::pair ours(mismatch.step, mismatch.key.phase);
    const std::pair theirs(divergence->step, divergence->key.phase);
    // Ranks that scale by their own numbers part their replicas too, but the ratios say more.
    if (mismatch.finding.kind == sim::FindingKind::not_comparable) {
      if (theirs != std::pair(std::int64_t{0}, Phase::before)) findings.push_back(mismatch.finding);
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
