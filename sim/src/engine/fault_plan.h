#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "manyrank/sim/controls.h"
#include "manyrank/sim/match.h"

namespace manyrank::sim {

// The faults that were asked for. Each strikes once in a job, so not again after a restart.
class FaultPlan {
 public:
  explicit FaultPlan(std::vector<Fault> faults) : waiting_(std::move(faults)) {}

  void expect(Fault fault) { waiting_.push_back(fault); }
  bool strike(Fault fault, const Site& site) {
    if (std::erase(waiting_, fault) == 0) return false;
    if (fault.kind != Fault::Kind::oom && !cause_) {
      cause_ = Remark{FindingKind::rank_failed,
                      fault.describe() + ", and the job did not recover",
                      {{fault.rank, site, "the fault struck here"}},
                      "To recover, notice the error (wait with a timeout, or poll "
                      "ncclCommGetAsyncError), abort the communicator, and make a new one."};
    }
    return true;
  }

  // The first fault that has broken a communicator.
  [[nodiscard]] const std::optional<Remark>& cause() const { return cause_; }

  // A test of recovery must not pass because there was nothing to recover from.
  [[nodiscard]] std::optional<Remark> unused() const {
    if (waiting_.empty()) return std::nullopt;
    const Fault& fault = waiting_.front();
    const char* const what = fault.kind == Fault::Kind::oom ? "allocation " : "NCCL call ";
    return Remark{FindingKind::rank_failed,
                  "a fault that was asked for never struck",
                  {{fault.rank, {}, "ended before its " + (what + std::to_string(fault.at))}},
                  "Choose an earlier one."};
  }

 private:
  std::vector<Fault> waiting_;
  std::optional<Remark> cause_;
};

}  // namespace manyrank::sim
