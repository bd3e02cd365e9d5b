#include "checks/deadlock.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "manyrank/sim/explanation.h"

namespace manyrank::sim {
namespace {

constexpr std::size_t kCallsShownPerRank = 4;

std::string_view describe(Hold hold, bool on_gpu) {
  switch (hold) {
    case Hold::tensor_op:
      return on_gpu ? "is held until that call is matched"
                    : "is held in a tensor op on the same memory";
    case Hold::queue_full:
      return "is held because the stream's queue is full";
    case Hold::host_call:
      return "waits here for that call";
    default:
      break;
  }
  return "is held until the device catches up";
}

// Says, for the chosen transfers, who waits where and for whom.
class WaitTable {
 public:
  WaitTable(const JobState& job, const WaitGraph& graph, bool stuck_only) : job_(job) {
    std::map<ContextId, std::vector<const StuckCall*>> by_context;
    for (const auto& [transfer, calls] : graph.calls()) {
      if ((stuck_only && graph.can_finish(transfer)) || job.recovery.is_excused(transfer.context))
        continue;
      for (const StuckCall& call : calls) by_context[transfer.context].push_back(&call);
    }
    std::vector<ContextId> order;
    order.reserve(by_context.size());
    for (const auto& entry : by_context) order.push_back(entry.first);
    std::ranges::stable_sort(order, {}, [&](ContextId id) { return job.contexts[id].rank; });
    for (const ContextId id : order) add_waiter(id, by_context[id]);
    for (const auto& [rank, id] : needed_) {
      if (std::ranges::count(waiting, rank) == 0) add_missing_rank(rank, id);
    }
  }

  void add_all_that_run() {
    for (const ContextId id : job_.contexts.ids()) {
      const int rank = job_.contexts[id].rank;
      const bool has_row = needed_.contains(rank) || std::ranges::count(waiting, rank) != 0;
      const bool is_left =
          job_.worlds.is_current(id) || job_.worlds.has_failed(job_.contexts[id].world);
      if (job_.contexts.is_running_rank(id) && is_left && !has_row) add_missing_rank(rank, id);
    }
  }

  Explanation explanation;
  std::vector<int> waiting;
  std::vector<int> finished;

 private:
  void add_waiter(ContextId id, std::vector<const StuckCall*> calls) {
    const ContextTable::Record& context = job_.contexts[id];
    calls.resize(std::min(calls.size(), kCallsShownPerRank));
    std::set<SiteId> shown;
    for (const StuckCall* call : calls) {
      const int rank = call->rank >= 0 ? call->rank : context.rank;
      if (std::ranges::count(waiting, rank) == 0) waiting.push_back(rank);
      std::vector<int> ranks;
      for (const Need& need : call->needs) {
        ranks.push_back(need.rank);
        needed_.try_emplace(need.rank, need.context ? need.context : launched_context(need.rank));
      }
      shown.insert(call->site);
      const bool is_choice = call->needs_any && ranks.size() > 1;
      explanation.add(rank, job_.contexts.site(id, call->site),
                      ranks.empty() ? call->what
                                    : fmt::format("{} waits for {}{}", call->what,
                                                  is_choice ? "one of " : "", name_ranks(ranks)));
    }
    for (const Await& wait : job_.held.of(id)) {
      if (shown.contains(wait.site)) continue;
      explanation.add(waiting.back(), job_.contexts.site(id, wait.site),
                      std::string(describe(wait.hold, job_.controls.on_gpu)));
    }
  }

  void add_missing_rank(int rank, std::optional<ContextId> id) {
    if (!id) return explanation.add(rank, {}, "has not joined the job");
    const ContextTable::Record& context = job_.contexts[*id];
    if (!job_.held.of(*id).empty()) return explanation.add(rank, {}, "has not made the call");
    const std::string calls = counted(context.checked_calls, "NCCL call");
    if (context.state != RankState::finished) {
      return explanation.add(rank, {}, fmt::format("busy outside NCCL, after {}", calls));
    }
    finished.push_back(rank);
    explanation.add(rank, {},
                    (job_.recovery.is_excused(*id) ? "died after " : "finished after ") + calls);
  }

  [[nodiscard]] std::optional<ContextId> launched_context(int rank) const {
    const auto id = static_cast<ContextId>(rank);
    return rank >= 0 && job_.contexts.is_launched(id) ? std::optional(id) : std::nullopt;
  }

  const JobState& job_;
  std::map<int, std::optional<ContextId>> needed_;
};

// A stuck transfer alone proves nothing while its owner runs: the owner may still abort it.
bool owner_is_stuck(const JobState& job, const WaitGraph& graph) {
  return std::ranges::any_of(graph.calls(), [&](const auto& entry) {
    const TransferId transfer = entry.first;
    return !graph.can_finish(transfer) && !graph.can_go_on(transfer.context) &&
           job.contexts[transfer.context].rank >= 0 && !job.recovery.is_excused(transfer.context);
  });
}

// Whether a thread waits for the transfer in Gloo or on a store, and so not under NCCL's timeout.
bool is_host_call(const JobState& job, TransferId transfer) {
  return std::ranges::any_of(job.held.of(transfer.context), [&](const Await& wait) {
    return (wait.hold == Hold::host_call || wait.hold == Hold::open_ended) &&
           wait.tickets.front() == transfer.ticket;
  });
}

bool waits_in_a_host_call(const JobState& job, const WaitGraph& graph) {
  return std::ranges::any_of(graph.calls(), [&](const auto& entry) {
    return !graph.can_finish(entry.first) && is_host_call(job, entry.first);
  });
}

bool waits_on_a_store(const WaitGraph& graph) {
  return std::ranges::any_of(graph.calls(), [&](const auto& entry) {
    return !graph.can_finish(entry.first) &&
           std::ranges::any_of(
               entry.second, [](const StuckCall& call) { return call.what.starts_with("store."); });
  });
}

}  // namespace

std::optional<Finding> find_deadlock(const JobState& job, WaitGraph::Assumptions assumptions) {
  const WaitGraph graph(job, assumptions);
  if (!owner_is_stuck(job, graph)) return std::nullopt;
  if (auto mismatch = job.fabric->diagnose(*job.engine)) return mismatch;

  const WaitTable table(job, graph, /*stuck_only=*/true);
  const std::string waiting = name_ranks(table.waiting);
  const bool one = table.waiting.size() == 1;
  const bool has_store = waits_on_a_store(graph);
  constexpr std::string_view kStoreAdvice =
      "Make a rank set that key before it waits or ends: look at the key's spelling and its "
      "prefix, "
      "and for a branch on the rank.";
  if (!table.finished.empty()) {
    return table.explanation.finish(
        FindingKind::deadlock,
        fmt::format("{} {} for {}, which {} finished", waiting, one ? "waits" : "wait",
                    name_ranks(table.finished), table.finished.size() == 1 ? "has" : "have"),
        has_store ? kStoreAdvice
                  : "Make every rank of the group reach this call: look for a branch on the rank, "
                    "or a loop "
                    "whose length differs.");
  }
  assumptions.tensor_ops_queue = true;
  const WaitGraph on_gpu(job, assumptions);
  if (!on_gpu.anything_stuck() && job.controls.on_gpu) {
    return table.explanation.finish(
        FindingKind::unsupported_overlap,
        "on one GPU a rank waits for its call to be matched, and these ranks wait for each other",
        "This may be a deadlock, or may work on GPUs of their own. A run without --on gpu tells "
        "which.");
  }
  // A program seldom queues work on data that will be sent only after its next call on the CPU.
  if (!on_gpu.anything_stuck() && waits_in_a_host_call(job, graph)) {
    return table.explanation.finish(
        FindingKind::deadlock, fmt::format("{} wait for each other", waiting),
        "Make every rank reach the call on the CPU before it uses the result of a later NCCL call. "
        "On GPUs this hangs too, unless the rank in the tensor op makes that call before it next "
        "waits for its GPU.");
  }
  if (!on_gpu.anything_stuck()) {
    return table.explanation.finish(
        FindingKind::unsupported_overlap,
        "a tensor op must wait for a transfer while its rank goes on, which CPU devices cannot do",
        "This may work on GPUs. To run it here, make the calls that the other ranks need before "
        "using the result.");
  }
  return table.explanation.finish(
      FindingKind::deadlock,
      one ? fmt::format("{} waits for a call that can never come", waiting)
          : fmt::format("{} wait for calls that can never come", waiting),
      has_store
          ? kStoreAdvice
          : "Make the calls in one order on all ranks, and batch sends and receives that must run "
            "together.");
}

std::optional<Finding> describe_stall(const JobState& job, double seconds, bool even_if_idle) {
  const WaitGraph graph(job, {});
  const bool is_idle = std::ranges::all_of(graph.calls(), [&](const auto& entry) {
    return job.recovery.is_excused(entry.first.context) || entry.second.empty() ||
           is_host_call(job, entry.first);
  });
  if (is_idle && !even_if_idle) return std::nullopt;
  if (auto mismatch = job.fabric->diagnose(*job.engine)) return mismatch;
  WaitTable table(job, graph, /*stuck_only=*/false);
  if (is_idle) table.add_all_that_run();
  return table.explanation.finish(
      FindingKind::stall, fmt::format("no NCCL call was made or finished for {:g} s", seconds),
      "See in the stacks what the ranks wait for, or raise --timeout if they are only slow.");
}

}  // namespace manyrank::sim
