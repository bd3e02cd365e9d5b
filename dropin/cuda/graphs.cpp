// Captured graphs, and the executable graphs that are made from them.

#include "graphs.h"

#include <algorithm>

using namespace manyrank::cuda;
namespace sim = manyrank::sim;

namespace {

// Each has a copy of the work, since only the launches of one executable graph take turns.
struct Executable {
  sim::Graph graph;
  std::shared_ptr<const sim::Graph> source;  // stays among the LiveGraphs

  void take_work_of(std::shared_ptr<const sim::Graph> next) {
    graph.copy_work_of(*next);
    source = std::move(next);
  }
};

using Graphs = manyrank::dropin::Handles<sim::Graph>;
using Executables = manyrank::dropin::Handles<Executable>;
constexpr const char* kNoGraph = "this is no graph, or it has been destroyed";
constexpr const char* kNoExecutable = "this is no executable graph, or it has been destroyed";

std::shared_ptr<sim::Graph> find_graph(Session& session, cudaGraph_t handle) {
  auto graph = session.parts.get<Graphs>().find(handle);
  require(graph != nullptr, kNoGraph);
  return graph;
}

std::shared_ptr<Executable> find_executable(Session& session, cudaGraphExec_t handle) {
  auto executable = session.parts.get<Executables>().find(handle);
  require(executable != nullptr, kNoExecutable);
  return executable;
}

// The allowed flags concern allocations and kernels, which no graph here has.
void instantiate(Session& session, cudaGraphExec_t* result, cudaGraph_t graph,
                 unsigned long long flags) {
  constexpr unsigned long long kAllowed =
      cudaGraphInstantiateFlagAutoFreeOnLaunch | cudaGraphInstantiateFlagUseNodePriority;
  cudaGraphExec_t& handle = output(result);
  require((flags & ~kAllowed) == 0, "these flags are not simulated");
  auto executable = std::make_shared<Executable>();
  executable->take_work_of(find_graph(session, graph));
  handle =
      static_cast<cudaGraphExec_t>(session.parts.get<Executables>().add(std::move(executable)));
}

cudaGraphExecUpdateResult compare_for_update(const sim::Graph& old, const sim::Graph& next) {
  const auto one = old.outline();
  const auto two = next.outline();
  constexpr auto kAfter = &sim::Graph::Outline::after;
  if (!std::ranges::equal(one, two, {}, kAfter, kAfter)) {
    return cudaGraphExecUpdateErrorTopologyChanged;
  }
  return one == two ? cudaGraphExecUpdateSuccess : cudaGraphExecUpdateErrorNodeTypeChanged;
}

}  // namespace

cudaGraph_t manyrank::cuda::add_graph(Session& session, std::shared_ptr<sim::Graph> graph) {
  return static_cast<cudaGraph_t>(session.parts.get<Graphs>().add(std::move(graph)));
}

cudaError_t cudaGraphClone(cudaGraph_t* clone, cudaGraph_t graph) {
  return guarded(__func__, [&](Session& session) {
    cudaGraph_t& handle = output(clone);
    handle = add_graph(session, find_graph(session, graph));  // nothing can change a graph
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return guarded(__func__, [&](Session& session) {
    require(nodes == nullptr, "manyrank gives only the number of nodes: pass null for the nodes",
            cudaErrorNotSupported);
    output(count) = find_graph(session, graph)->size();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return guarded(__func__, [&](Session& session) {
    require(session.parts.get<Graphs>().take(graph) != nullptr, kNoGraph);
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return guarded(__func__, [&](Session& s) { instantiate(s, executable, graph, flags); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return guarded(__func__, [&](Session& s) { instantiate(s, executable, graph, flags); });
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* info) {
  return guarded(__func__, [&](Session& session) {
    output(info) = {cudaGraphExecUpdateError, nullptr, nullptr};
    const auto target = find_executable(session, executable);
    const auto next = find_graph(session, graph);
    info->result = compare_for_update(target->graph, *next);
    require(info->result == cudaGraphExecUpdateSuccess,
            "the graphs differ in their nodes or their dependencies",
            cudaErrorGraphExecUpdateFailure);
    target->take_work_of(next);
  });
}

// An upload only makes a real GPU's first launch faster, so there is nothing to do but check it.
cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return guarded(__func__, [&](Session& session) {
    find_executable(session, executable);
    session.context().refuse_if_capturing(enter(session, stream),
                                          "a graph cannot be uploaded in a capture");
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return guarded(__func__, [&](Session& session) {
    const auto launched = find_executable(session, executable);
    if (launched->graph.has_transfers()) Caller::current().count_as_active();
    launched->graph.launch(session.context(), enter(session, stream));
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return guarded(__func__, [&](Session& session) {
    require(session.parts.get<Executables>().take(executable) != nullptr, kNoExecutable);
  });
}
