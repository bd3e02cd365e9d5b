// Says what the verdict of a dry run rests on.

#include <fmt/format.h>

#include "checks/check.h"
#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

class DryRunCheck final : public Check {
 public:
  using Check::Check;

  void on(const event::Explaining& event) override {
    const FindingKind kind = event.finding.kind;
    const bool may_follow = kind == FindingKind::rank_failed || kind == FindingKind::deadlock ||
                            kind == FindingKind::stall;
    if (!may_follow || job_.controls.running_ranks.empty()) return;
    event.finding.message.insert(event.finding.message.rfind('\n'),
                                 "\n  Only some ranks ran. If this needs the others' own values, "
                                 "keys or files, add them with "
                                 "--run-ranks.");
  }

  void on(const event::Reporting& event) override {
    Report& report = event.report;
    report.is_dry_run = true;
    report.running_ranks = job_.controls.running_ranks;
    report.notices.insert(
        "dry run: large tensors were not computed, and their values read as 1. The checks of "
        "training were off");
    if (report.running_ranks.empty()) return;
    report.notices.insert(
        fmt::format("dry run: only {} ran, and calls were matched only among them",
                    name_ranks(report.running_ranks)));
  }
};

}  // namespace

std::unique_ptr<Check> make_dry_run_check(const CheckSetup& setup) {
  return setup.job.controls.dry_run ? std::make_unique<DryRunCheck>(setup) : nullptr;
}

}  // namespace manyrank::sim
