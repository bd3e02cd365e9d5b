#include "family.h"

namespace manyrank::nccl {
namespace {

int job_rank_of(const fakecomm::Invitation& invitation) {
  auto& ranks = session().parts.get<dropin::JobRanks>();
  const std::lock_guard lock(ranks.mutex);
  return ranks.by_device.try_emplace(invitation.device, invitation.rank).first->second;
}

}  // namespace

int Families::add_root(const fakecomm::Invitation& invitation) {
  if (const auto rank = session().rank()) return *rank;
  const std::lock_guard lock(mutex_);
  const sim::Identify self{invitation.id, invitation.rank, invitation.size};
  session().context().post(self);
  if (!first_) {
    first_ = self;
    Caller::current().saw_abort = false;  // the call that ended the last family may have failed
  }
  // The engine calls a process by the rank that it has given last.
  if (first_->rank != self.rank) session().context().post(*first_);
  ++live_;
  return job_rank_of(invitation);
}

int Families::add_child(const fakecomm::Invitation& invitation) {
  if (const auto rank = session().rank()) return *rank;
  const std::lock_guard lock(mutex_);
  ++live_;
  return job_rank_of(invitation);
}

void Families::remove() {
  if (session().rank()) return;
  const std::lock_guard lock(mutex_);
  if (--live_ > 0) return;
  session().context().post(sim::LeaveWorld{});
  first_.reset();
  Caller::current().saw_abort = false;
  auto& ranks = session().parts.get<dropin::JobRanks>();
  const std::lock_guard ranks_lock(ranks.mutex);
  ranks.by_device.clear();
}

}  // namespace manyrank::nccl
