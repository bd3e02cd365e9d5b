#include "engine/recovery.h"

#include <fmt/format.h>

#include "manyrank/sim/explanation.h"

namespace manyrank::sim {

void Recovery::expect(ContextId id, Fault fault) {
  fault.rank = contexts_[id].rank;
  waiting_.push_back(fault);
}

bool Recovery::reach(ContextId id, const ReachFaultPoint& point) {
  Fault fault = point.fault;
  if (fault.rank >= 0 && fault.rank != contexts_[id].rank) return false;
  fault.rank = contexts_[id].rank;
  if (std::erase(waiting_, fault) == 0) return false;

  report_.notices.insert(fault.describe());
  if (fault.kind == Fault::Kind::kill) {
    excuse(id);
    report_.killed_ranks.insert(fault.rank);
  }
  if (fault.kind != Fault::Kind::oom && !first_faults_.contains(contexts_[id].world)) {
    first_faults_[contexts_[id].world] =
        Remark{FindingKind::rank_failed,
               fault.describe() + ", and the job did not recover",
               {{fault.rank, contexts_.site(id, point.site), "the fault struck here"}},
               "To recover, notice the error (wait with a timeout, or poll "
               "ncclCommGetAsyncError), abort the communicator, and make a new one."};
  }
  return true;
}

std::optional<Remark> Recovery::unused_fault() const {
  if (waiting_.empty()) return std::nullopt;
  const Fault& fault = waiting_.front();
  const char* const what = fault.kind == Fault::Kind::oom ? "allocation" : "NCCL call";
  return Remark{FindingKind::rank_failed,
                "a fault that was asked for never struck",
                {{fault.rank, {}, fmt::format("ended before its {} {}", what, fault.at)}},
                "Choose an earlier one."};
}

void Recovery::note_attempt(ContextId id, std::string attempt) {
  if (failed_attempts_.contains(attempt)) excuse(id);
  attempts_[id] = std::move(attempt);
}

std::string Recovery::attempt_of(ContextId id) const {
  const auto found = attempts_.find(id);
  return found != attempts_.end() ? found->second : "";
}

bool Recovery::leave_to_launcher(ContextId id, const Remark& failure) {
  const std::string attempt = attempt_of(id);
  if (attempt.empty() || failure.kind == FindingKind::invalid_buffer) return false;
  failed_attempts_.insert(attempt);
  for (const auto& [context, its_attempt] : attempts_) {
    if (its_attempt == attempt) excuse(context);
  }
  const Remark::Row& row = failure.rows.front();
  report_.notices.insert(fmt::format("rank {}{} ({}{}{}), and its launcher started the ranks again",
                                     row.rank, failure.headline, name_site(row.site),
                                     row.site.known() ? ": " : "", row.what));
  return true;
}

}  // namespace manyrank::sim
