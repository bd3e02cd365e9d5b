// The beginning and the end of a capture, and what its mode forbids to each thread.

#include "captures.h"

#include <fmt/format.h>

#include <cstring>

#include "graphs.h"
#include "manyrank/dropin/live_graphs.h"

namespace manyrank::cuda {
namespace {

// Of one thread or fiber.
struct CaptureThread {
  const void* id = dropin::new_handle();  // an address could be that of an earlier thread
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;

  static CaptureThread& current() { return Caller::current().parts.get<CaptureThread>(); }
};

struct OpenCapture {
  const void* thread = nullptr;
  cudaStreamCaptureMode mode{};

  [[nodiscard]] bool forbids_unsafe_calls_to(const CaptureThread& caller) const {
    if (mode == cudaStreamCaptureModeRelaxed || caller.mode == cudaStreamCaptureModeRelaxed) {
      return false;
    }
    return thread == caller.id ||
           (mode == cudaStreamCaptureModeGlobal && caller.mode == cudaStreamCaptureModeGlobal);
  }
};

// Of one session. Its lock is taken before the context's.
struct OpenCaptures {
  std::mutex mutex;
  std::map<sim::Stream, OpenCapture> by_first_stream;
};

// A C caller may pass any int as an enum, which C++ may not read as that enum.
cudaStreamCaptureMode checked_mode(const cudaStreamCaptureMode& mode) {
  int number = 0;
  std::memcpy(&number, &mode, sizeof(number));
  require(number >= 0 && number <= cudaStreamCaptureModeRelaxed, "there is no such mode");
  return mode;
}

// A question about the default stream is the one use of it that invalidates no capture.
sim::CaptureInfo capture_of(Session& session, cudaStream_t handle) {
  const sim::Stream stream = session.find_stream(handle, Caller::current().device);
  require(stream.index != 0 || !session.has_blocking_capture(stream.device),
          "the default stream cannot be used while a blocking stream captures a graph",
          cudaErrorStreamCaptureImplicit);
  return session.context().capture_info(stream);
}

cudaStreamCaptureStatus status_of(const sim::CaptureInfo& capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture.is_invalidated ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
}

}  // namespace

void refuse_unsafe_call(Session& session, std::string_view what) {
  auto& open = session.parts.get<OpenCaptures>();
  const std::lock_guard lock(open.mutex);
  std::string why;
  for (const auto& [stream, capture] : open.by_first_stream) {
    const CaptureThread& caller = CaptureThread::current();
    if (!capture.forbids_unsafe_calls_to(caller)) continue;
    why = fmt::format("{} is not allowed while {}: make it before or after the capture", what,
                      capture.thread == caller.id
                          ? "this thread captures a graph in a mode that is not relaxed"
                          : "another thread captures a graph in the global mode");
    invalidate_capture(session, stream, why);
  }
  if (!why.empty()) throw sim::CaptureError(sim::CaptureError::Cause::unsupported, why);
}

void invalidate_capture(Session& session, sim::Stream stream, std::string_view why) {
  try {
    session.context().refuse_if_capturing(stream, why);
  } catch (const sim::CaptureError&) {  // NOLINT(bugprone-empty-catch): the caller has its own
  }
}

void abandon_capture(Session& session, sim::Stream stream) {
  auto& open = session.parts.get<OpenCaptures>();
  const std::lock_guard lock(open.mutex);
  if (open.by_first_stream.erase(stream) == 0) return;
  try {
    session.context().end_capture(stream);
  } catch (const sim::CaptureError&) {  // NOLINT(bugprone-empty-catch): nobody wants the graph
  }
}

}  // namespace manyrank::cuda

using namespace manyrank::cuda;
namespace sim = manyrank::sim;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return guarded(__func__, [&](Session& session) {
    const OpenCapture capture{CaptureThread::current().id, checked_mode(mode)};
    const sim::Stream first = session.find_stream(stream, Caller::current().device);
    auto& open = session.parts.get<OpenCaptures>();
    const std::lock_guard lock(open.mutex);
    session.context().begin_capture(first);
    open.by_first_stream[first] = capture;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return guarded(__func__, [&](Session& session) {
    output(graph) = nullptr;
    const sim::Stream first = session.find_stream(stream, Caller::current().device);
    auto& open = session.parts.get<OpenCaptures>();
    const std::lock_guard lock(open.mutex);
    if (const auto found = open.by_first_stream.find(first); found != open.by_first_stream.end()) {
      require(found->second.mode == cudaStreamCaptureModeRelaxed ||
                  found->second.thread == CaptureThread::current().id,
              "another thread has begun this capture, and its mode is not relaxed",
              cudaErrorStreamCaptureWrongThread);
      open.by_first_stream.erase(found);
    }
    const std::uint64_t id = session.context().capture_info(first).id;
    const std::shared_ptr<sim::Graph> captured = session.context().end_capture(first);
    session.parts.get<manyrank::dropin::LiveGraphs>().add(id, captured);
    *graph = add_graph(session, captured);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return guarded(__func__, [&](Session& s) { output(status) = status_of(capture_of(s, stream)); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  return guarded(__func__, [&](Session& session) {
    const sim::CaptureInfo capture = capture_of(session, stream);
    output(status) = status_of(capture);
    if (*status != cudaStreamCaptureStatusActive) return;
    if (id != nullptr) *id = capture.id;
    require(graph == nullptr && dependencies == nullptr && edges == nullptr &&
                dependency_count == nullptr,
            "manyrank gives only the status and the id of a capture: pass null for the rest",
            cudaErrorNotSupported);
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return guarded(__func__, [&] {
    const cudaStreamCaptureMode next = checked_mode(output(mode));
    *mode = std::exchange(CaptureThread::current().mode, next);
  });
}
