#include "device/cuda_graph.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

struct OpenCaptures {
  std::mutex mutex;
  std::map<std::uint64_t, std::shared_ptr<CudaGraph>> graphs;  // by the capture's id
  std::atomic<int> count = 0;
};

OpenCaptures& open_captures() {
  static auto* const instance = new OpenCaptures;
  return *instance;
}

}  // namespace

bool CudaGraph::may_capture() { return open_captures().count != 0; }

CudaGraph* CudaGraph::capturing(sim::Stream stream) {
  sim::Context* const context = may_capture() ? device_owner_if_any() : nullptr;
  const sim::CaptureInfo capture =
      context != nullptr ? context->capture_info(stream) : sim::CaptureInfo();
  if (!capture) return nullptr;
  const std::lock_guard lock(open_captures().mutex);
  return open_captures().graphs.at(capture.id).get();
}

void CudaGraph::begin_capture(std::shared_ptr<GraphPool> pool) {
  TORCH_CHECK(!graph_ && !capture_stream_,
              "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
              "create a new instance.");
  const sim::Stream stream = current_stream(-1);
  TORCH_CHECK(stream.index != 0, "CUDA graphs must be captured on a non-default stream.");
  draws_ = {};
  draws_.add(default_generator(-1));
  for (const at::Generator& generator : generators_) draws_.add(generator);
  sim::Context& context = device_context();
  context.begin_capture(stream);
  const std::uint64_t id = context.capture_info(stream).id;
  {
    const std::lock_guard lock(open_captures().mutex);
    open_captures().graphs[id] = shared_from_this();
    ++open_captures().count;
  }
  capture_stream_ = stream;
  pool_ = std::move(pool);
  pool_->begin_capture();
}

void CudaGraph::end_capture() {
  const sim::Stream stream = current_stream(-1);
  TORCH_CHECK(capture_stream_ == stream, "Capture must end on the same stream it began on.");
  const std::shared_ptr<CudaGraph> kept = shared_from_this();
  const std::uint64_t id = device_context().capture_info(stream).id;
  const auto close = c10::make_scope_exit([&] {
    const std::lock_guard lock(open_captures().mutex);
    open_captures().graphs.erase(id);
    --open_captures().count;
  });
  capture_stream_.reset();
  draws_.end_capture();
  graph_ = device_context().end_capture(stream);
  if (graph_->size() == 0) {
    TORCH_WARN(
        "The CUDA Graph is empty. This usually means that the graph was attempted to be captured "
        "on wrong device or stream.");
  }
}

void CudaGraph::replay() {
  TORCH_CHECK(graph_, "Called CUDAGraph::replay without a preceding successful capture.");
  const sim::Stream stream = current_stream(static_cast<c10::DeviceIndex>(graph_->device()));
  TORCH_CHECK(capturing(stream) == nullptr, "Cannot prepare for replay during capturing stage.");
  // A replay is no sequence of ops to a TorchDispatchMode, whatever the CPU's kernels call.
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  draws_.begin_replay();
  graph_->launch(device_context(), stream);
}

void capture_work(sim::Stream stream, std::string what, std::vector<sim::Access> accesses,
                  std::function<void()> run) {
  sim::Context& context = device_context();
  context.capture(stream, {std::move(what), context.op_site(), std::move(accesses),
                           [run = std::move(run)](sim::Stream on) {
                             const c10::StreamGuard current(to_torch(on));
                             run();
                           }});
}

}  // namespace manyrank::pytorch
