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
    std::string& message = event.finding.message;
    const FindingKind kind = event.finding.kind;
    const bool waits_on_store =
        kind == FindingKind::deadlock && message.find("store.") != std::string::npos;
    if (job_.controls.running_ranks.empty()) return;
    const std::size_t before_advice = std::min(message.rfind('\n'), message.size());
    if (waits_on_store || kind == FindingKind::stall) {
      message.insert(before_advice,
                     "\n  The ranks that did not run have set no key and written no file. "
                     "--run-ranks adds them.");
    } else if (kind == FindingKind::rank_failed) {
      message.insert(before_advice,
                     "\n  The values from the ranks that did not run are made up. If they have "
                     "caused this, add those ranks with --run-ranks.");
    }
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
        fmt::format("dry run: only {} ran, and calls were matched only among them. The others were "
                    "taken to send the same values",
                    name_ranks(report.running_ranks)));
  }
};

}  // namespace

std::unique_ptr<Check> make_dry_run_check(const CheckSetup& setup) {
  return setup.job.controls.dry_run ? std::make_unique<DryRunCheck>(setup) : nullptr;
}

}  // namespace manyrank::sim
