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
    default:
      break;
  }
  return "is held until the device catches up";
}

// Says, for the chosen transfers, who waits where and for whom.
class Scene {
 public:
  Scene(const Engine& engine, const WaitGraph& graph, bool stuck_only) : engine_(engine) {
    std::map<ContextId, std::vector<const StuckCall*>> by_context;
    for (const auto& [transfer, calls] : graph.calls()) {
      if ((stuck_only && graph.can_finish(transfer)) || engine.context(transfer.context).excused)
        continue;
      for (const StuckCall& call : calls) by_context[transfer.context].push_back(&call);
    }
    std::vector<ContextId> order;
    order.reserve(by_context.size());
    for (const auto& entry : by_context) order.push_back(entry.first);
    std::ranges::stable_sort(order, {}, [&](ContextId id) { return engine.context(id).rank; });
    for (const ContextId id : order) add_waiter(id, by_context[id]);
    for (const auto& [rank, id] : needed_) {
      if (std::ranges::count(waiting, rank) == 0) add_absentee(rank, id);
    }
  }

  void add_all_that_run() {
    for (std::size_t index = 0; index < engine_.context_count(); ++index) {
      const auto id = static_cast<ContextId>(index);
      if (engine_.context(id).running) add_absentee(engine_.context(id).rank, id);
    }
  }

  Explanation explanation;
  std::vector<int> waiting;
  std::vector<int> finished;

 private:
  void add_waiter(ContextId id, std::vector<const StuckCall*> calls) {
    const ContextState& context = engine_.context(id);
    calls.resize(std::min(calls.size(), kCallsShownPerRank));
    std::set<SiteId> shown;
    for (const StuckCall* call : calls) {
      const int rank = call->rank >= 0 ? call->rank : context.rank;
      if (std::ranges::count(waiting, rank) == 0) waiting.push_back(rank);
      std::vector<int> ranks;
      for (const Need& need : call->needs) {
        ranks.push_back(need.rank);
        needed_.try_emplace(need.rank, need.context ? need.context : seat_of(need.rank));
      }
      shown.insert(call->site);
      explanation.add(rank, engine_.site(id, call->site),
                      ranks.empty()
                          ? call->what
                          : fmt::format("{} waits for {}", call->what, name_ranks(ranks)));
    }
    for (const Await& wait : context.waits) {
      if (shown.contains(wait.site)) continue;
      explanation.add(waiting.back(), engine_.site(id, wait.site),
                      std::string(describe(wait.hold, engine_.is_on_gpu())));
    }
  }

  void add_absentee(int rank, std::optional<ContextId> id) {
    if (!id) return explanation.add(rank, {}, "has not joined the job");
    const ContextState& context = engine_.context(*id);
    if (!context.waits.empty()) return explanation.add(rank, {}, "has not made the call");
    const std::string calls = counted(context.checked_calls, "NCCL call");
    if (context.finished) finished.push_back(rank);
    explanation.add(rank, {},
                    context.finished ? (context.excused ? "died after " : "finished after ") + calls
                                     : fmt::format("busy outside NCCL, after {}", calls));
  }

  [[nodiscard]] std::optional<ContextId> seat_of(int rank) const {
    const auto id = static_cast<ContextId>(rank);
    if (static_cast<std::size_t>(rank) >= engine_.context_count()) return std::nullopt;
    return engine_.context(id).seated ? std::optional(id) : std::nullopt;
  }

  const Engine& engine_;
  std::map<int, std::optional<ContextId>> needed_;
};

// A stuck transfer alone proves nothing while its owner runs: the owner may still abort it.
bool owner_is_stuck(const Engine& engine, const WaitGraph& graph) {
  return std::ranges::any_of(graph.calls(), [&](const auto& entry) {
    const TransferId transfer = entry.first;
    return !graph.can_finish(transfer) && !graph.can_go_on(transfer.context) &&
           engine.context(transfer.context).rank >= 0 && !engine.context(transfer.context).excused;
  });
}

}  // namespace

std::optional<Finding> find_deadlock(const Engine& engine, WaitGraph::Assumptions assumptions) {
  const WaitGraph graph(engine, assumptions);
  if (!owner_is_stuck(engine, graph)) return std::nullopt;
  if (auto mismatch = engine.fabric().diagnose(engine)) return mismatch;

  const Scene scene(engine, graph, /*stuck_only=*/true);
  const std::string waiting = name_ranks(scene.waiting);
  const bool one = scene.waiting.size() == 1;
  if (!scene.finished.empty()) {
    return scene.explanation.finish(
        FindingKind::deadlock,
        fmt::format("{} {} for {}, which {} finished", waiting, one ? "waits" : "wait",
                    name_ranks(scene.finished), scene.finished.size() == 1 ? "has" : "have"),
        "Make every rank of the group reach this call: look for a branch on the rank, or a loop "
        "whose length differs.");
  }
  assumptions.tensor_ops_queue = true;
  const WaitGraph on_gpu(engine, assumptions);
  if (!on_gpu.anything_stuck() && engine.is_on_gpu()) {
    return scene.explanation.finish(
        FindingKind::unsupported_overlap,
        "on one GPU a rank waits for its call to be matched, and these ranks wait for each other",
        "This may be a deadlock, or may work on GPUs of their own. A run without --on gpu tells "
        "which.");
  }
  if (!on_gpu.anything_stuck()) {
    return scene.explanation.finish(
        FindingKind::unsupported_overlap,
        "a tensor op must wait for a transfer while its rank goes on, which CPU devices cannot do",
        "This may work on GPUs. To run it here, make the calls that the other ranks need before "
        "using the result.");
  }
  return scene.explanation.finish(
      FindingKind::deadlock,
      one ? fmt::format("{} waits for a call that can never come", waiting)
          : fmt::format("{} wait for calls that can never come", waiting),
      "Make the calls in one order on all ranks, and batch sends and receives that must run "
      "together.");
}

std::optional<Finding> describe_stall(const Engine& engine, double seconds, bool even_if_idle) {
  const WaitGraph graph(engine, {});
  const bool is_idle = std::ranges::all_of(graph.calls(), [&](const auto& entry) {
    return engine.context(entry.first.context).excused;
  });
  if (is_idle && !even_if_idle) return std::nullopt;
  if (auto mismatch = engine.fabric().diagnose(engine)) return mismatch;
  Scene scene(engine, graph, /*stuck_only=*/false);
  if (is_idle) scene.add_all_that_run();
  return scene.explanation.finish(
      FindingKind::stall, fmt::format("no NCCL call was made or finished for {:g} s", seconds),
      "See what the missing ranks wait for (Gloo, a store, a file), or raise --timeout if they "
      "are only slow.");
}

}  // namespace manyrank::sim
