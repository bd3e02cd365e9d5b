#include "engine/timeouts.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace manyrank::sim {

// For each unfinished transfer, the running context that has kept it waiting for longest, whether
// directly or through other ranks.
class Timeouts::Delays {
 public:
  struct Delay {
    double seconds = 0;
    std::optional<ContextId> by;  // none if the transfer waits for what can never come
  };

  Delays(const JobState& job, double seconds, const std::function<double(ContextId)>& elsewhere)
      : job_(job), seconds_(seconds) {
    for (const ContextId id : job.contexts.ids()) add_waiters_of(id);
    std::vector<std::pair<Delay, Node>> causes;
    for (const auto& [node, waiters] : waiters_) {
      if (node.ticket != Ticket{}) continue;
      if (node == kStranger) {
        causes.push_back({{}, node});
        continue;
      }
      if (job.contexts[node.context].state == RankState::finished) {
        causes.push_back({{seconds}, node});
      } else if (job.held.has_free_thread(node.context)) {
        causes.push_back({{elsewhere(node.context), node.context}, node});
      } else if (awaits_turn(node.context)) {
        causes.push_back({{}, node});
      }
    }
    std::ranges::stable_sort(causes, std::greater(),
                             [](const auto& cause) { return cause.first.seconds; });
    for (const auto& [delay, node] : causes) spread(delay, node);
  }

  [[nodiscard]] Delay of(TransferId transfer) const {
    const auto found = delays_.find(transfer);
    return found != delays_.end() ? found->second : Delay{seconds_};
  }

 private:
  // A transfer, or with no ticket a context's program.
  using Node = TransferId;
  // A rank that has not joined yet.
  static constexpr Node kStranger{ContextId{std::numeric_limits<std::uint32_t>::max()}};

  void add_waiters_of(ContextId id) {
    for (const auto& [ticket, transfer] : job_.transfers.of(id)) {
      for (const Ticket earlier : transfer.request.after) {
        waiters_[{id, earlier}].push_back({id, ticket});
      }
      if (!transfer.started) continue;
      for (const StuckCall& call : job_.fabric->explain(*job_.engine, {id, ticket})) {
        for (const Need& need : call.needs) waiters_[node_of(need)].push_back({id, ticket});
      }
    }
    if (job_.held.has_free_thread(id)) return;
    for (const Await& wait : job_.held.of(id)) {
      for (const Ticket ticket : wait.tickets) waiters_[{id, ticket}].push_back({id});
    }
  }

  // In a serial job, a wait that is over is answered only in its rank's turn.
  [[nodiscard]] bool awaits_turn(ContextId id) const {
    const auto is_unfinished = [&](Ticket ticket) {
      return job_.transfers.of(id).contains(ticket);
    };
    return std::ranges::any_of(job_.held.of(id), [&](const Await& wait) {
      return std::ranges::none_of(wait.tickets, is_unfinished);
    });
  }

  [[nodiscard]] Node node_of(const Need& need) const {
    if (!need.context) return kStranger;
    for (const auto& [ticket, transfer] : job_.transfers.of(*need.context)) {
      if (need.lane && std::ranges::count(transfer.request.lanes, *need.lane) != 0) {
        return {*need.context, ticket};
      }
    }
    return {*need.context};
  }

  void spread(const Delay& delay, Node cause) {
    for (std::vector<Node> next{cause}; !next.empty();) {
      const Node node = next.back();
      next.pop_back();
      const auto waiters = waiters_.find(node);
      if (!delays_.try_emplace(node, delay).second || waiters == waiters_.end()) continue;
      next.insert(next.end(), waiters->second.begin(), waiters->second.end());
    }
  }

  const JobState& job_;
  double seconds_;
  std::map<Node, std::vector<Node>> waiters_;
  std::map<Node, Delay> delays_;
};

void Timeouts::limit(ContextId id, LimitLane request) {
  forget_finished(id);
  for (const auto& [ticket, transfer] : job_.transfers.of(id)) {
    earlier_limits_[id].try_emplace(ticket, limit_of({id, ticket}));
  }
  limits_[id].erase(request.lane);
  // In a serial job, ranks wait for each other's turns as well.
  if (request.seconds <= 0 || job_.controls.serial) return;
  limits_[id][request.lane] = request.seconds;
  expect(request.seconds);
}

double Timeouts::limit_of(TransferId transfer) {
  const std::map<Ticket, double>& earlier = earlier_limits_[transfer.context];
  if (earlier.contains(transfer.ticket)) return earlier.at(transfer.ticket);
  const std::vector<LaneId>& lanes = job_.transfers[transfer].request.lanes;
  const std::map<LaneId, double>& limits = limits_[transfer.context];
  return !lanes.empty() && limits.contains(lanes.front()) ? limits.at(lanes.front()) : 0;
}

void Timeouts::forget_finished(ContextId id) {
  std::erase_if(earlier_limits_[id],
                [&](const auto& entry) { return !job_.transfers.of(id).contains(entry.first); });
}

void Timeouts::pass(double seconds, const std::function<double(ContextId)>& elsewhere) {
  const Delays delays(job_, seconds, elsewhere);
  shortest_ = 0;
  for (const ContextId id : job_.contexts.ids()) {
    job_.worlds.work_for(id);
    if (job_.contexts[id].state == RankState::finished || job_.has_verdict()) continue;
    for (const auto& [lane, limit] : limits_[id]) expect(limit);
    forget_finished(id);
    for (const auto& [ticket, limit] : earlier_limits_[id]) expect(limit);
    time_transfers(id, delays);
    time_waits(id, delays);
  }
}

// It is not known when a wait has begun, so its first interval does not count.
void Timeouts::time_waits(ContextId id, const Delays& delays) {
  const std::map<WaitId, double> before = std::exchange(of_waits_[id], {});
  std::vector<WaitId> over;
  for (const Await& wait : job_.held.of(id)) {
    if (wait.limit.seconds <= 0) continue;
    expect(wait.limit.seconds);
    double delay = 0;
    for (const Ticket ticket : wait.tickets) {
      if (job_.transfers.of(id).contains(ticket)) {
        delay = std::max(delay, delays.of({id, ticket}).seconds);
      }
    }
    const double counted = before.contains(wait.id) ? before.at(wait.id) + delay : 0;
    of_waits_[id][wait.id] = counted;
    if (counted >= wait.limit.seconds) over.push_back(wait.id);
  }
  for (const WaitId wait : over) job_.held.withdraw(id, wait, Hold::timed_out);
  if (!over.empty()) scheduler_.release_after_request(id);
}

void Timeouts::time_transfers(ContextId id, const Delays& delays) {
  const std::map<Ticket, double> before = std::exchange(of_transfers_[id], {});
  // A wait with a limit of its own raises an error, which says enough.
  const bool will_raise = std::ranges::any_of(
      job_.held.of(id), [](const Await& wait) { return wait.limit.seconds > 0; });
  for (const auto& [ticket, transfer] : job_.transfers.of(id)) {
    const double limit = limit_of({id, ticket});
    if (!transfer.started || limit == 0 || will_raise) continue;
    double& counted = of_transfers_[id][ticket];
    if (!before.contains(ticket)) continue;
    const Delays::Delay delay = delays.of({id, ticket});
    counted = before.at(ticket) + (delay.by ? delay.seconds : 0);
    if (delay.by && counted >= limit && before.at(ticket) < limit) {
      warn({id, ticket}, limit, *delay.by);
    }
  }
}

void Timeouts::warn(TransferId transfer, double limit, ContextId late) {
  Remark remark{
      FindingKind::timeout,
      fmt::format("a call waited longer than its group's timeout of {:g} s", limit),
      {},
      "On a cluster, PyTorch ends the job at that point. Give the group a longer timeout, or wait "
      "in a group that has one."};
  for (const StuckCall& call : job_.fabric->explain(*job_.engine, transfer)) {
    remark.rows.push_back({call.rank >= 0 ? call.rank : job_.contexts[transfer.context].rank,
                           job_.contexts.site(transfer.context, call.site), call.what + " waits"});
  }
  const ContextTable::Record& busy = job_.contexts[late];
  const bool has_call = busy.last_site != SiteId{};
  remark.rows.push_back(
      {busy.rank, job_.contexts.site(late, busy.last_site),
       fmt::format("is busy outside NCCL and tensor ops{}", has_call ? ", since this call" : "")});
  findings_.current().classify(std::move(remark), Severity::warning);
}

}  // namespace manyrank::sim
