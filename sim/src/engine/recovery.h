#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/context_table.h"

namespace manyrank::sim {

// Faults on demand and restarts by a launcher: the two ways in which a rank may end without that
// being an error. Such a context is excused.
class Recovery {
 public:
  Recovery(std::vector<Fault> faults, const ContextTable& contexts, Report& report)
      : contexts_(contexts), report_(report), waiting_(std::move(faults)) {}

  void expect(ContextId id, Fault fault);
  // Whether the fault fires. Each does once in a job, so not again after a restart.
  bool reach(ContextId id, const ReachFaultPoint& point);
  // The finding for a world that does not recover from its first broken communicator. May be null.
  [[nodiscard]] const Remark* first_fault(WorldId world) const {
    const auto found = first_faults_.find(world);
    return found != first_faults_.end() ? &found->second : nullptr;
  }
  // An error if a fault never fired: a test of recovery must not pass with nothing to recover from.
  [[nodiscard]] std::optional<Remark> unused_fault() const;

  // The context belongs to a launcher's attempt that another may follow.
  void note_attempt(ContextId id, std::string attempt);
  [[nodiscard]] std::string attempt_of(ContextId id) const;
  // True if the launcher will try again after this failure. The last attempt is judged as usual.
  bool leave_to_launcher(ContextId id, const Remark& failure);

  [[nodiscard]] bool is_excused(ContextId id) const { return excused_.contains(id); }
  void excuse(ContextId id) { excused_.insert(id); }
  // After a fault, it is also for their own launcher to say whether ranks that fail end the job.
  [[nodiscard]] bool may_fail(ContextId id) const {
    return is_excused(id) ||
           (!contexts_.is_launched(id) && first_faults_.contains(contexts_[id].world));
  }

 private:
  const ContextTable& contexts_;
  Report& report_;
  std::vector<Fault> waiting_;
  std::map<WorldId, Remark> first_faults_;
  std::map<ContextId, std::string> attempts_;
  std::set<std::string> failed_attempts_;
  std::set<ContextId> excused_;
};

}  // namespace manyrank::sim
