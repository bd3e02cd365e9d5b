#include <chrono>
#include <functional>

#include "api.h"
#include "captures.h"

using namespace manyrank::cuda;
namespace sim = manyrank::sim;

namespace {

class Event {
 public:
  struct Record {
    sim::Event point;
    std::optional<std::chrono::steady_clock::time_point> time;
  };

  Event(int device, bool timed) : device(device), timed(timed) {}

  Record last() {
    const std::lock_guard lock(mutex_);
    return record_;
  }
  void record(sim::Event point) {
    const std::lock_guard lock(mutex_);
    record_ = {std::move(point), std::chrono::steady_clock::now()};
  }

  const int device;
  const bool timed;

 private:
  std::mutex mutex_;
  Record record_;
};

using Events = manyrank::dropin::Handles<Event>;
constexpr const char* kNoEvent = "this is no event, or it has been destroyed";

std::shared_ptr<Event> find(Session& session, cudaEvent_t handle) {
  auto event = session.parts.get<Events>().find(handle);
  require(event != nullptr, kNoEvent, cudaErrorInvalidResourceHandle);
  return event;
}

void create_stream(Session& session, cudaStream_t* stream, unsigned int flags) {
  require(flags <= cudaStreamNonBlocking, "there are no such flags");
  cudaStream_t& handle = output(stream);
  handle = static_cast<cudaStream_t>(session.create_stream(Caller::current().device, flags == 0));
}

void create_event(Session& session, cudaEvent_t* event, unsigned int flags) {
  require(flags <= (cudaEventBlockingSync | cudaEventDisableTiming),
          "these flags are not simulated");
  cudaEvent_t& handle = output(event);
  handle = static_cast<cudaEvent_t>(session.parts.get<Events>().add(
      std::make_shared<Event>(Caller::current().device, (flags & cudaEventDisableTiming) == 0)));
}

// In a capture, an event only orders the graph's own work. If it is external, then each launch
// records it or waits for it.
void use_event(Session& session, sim::Stream stream, bool is_external, const char* what,
               std::function<void(sim::Stream)> use) {
  const sim::CaptureInfo capture = session.context().capture_info(stream);
  require(!capture.is_invalidated, "an earlier error has invalidated this stream's capture",
          cudaErrorStreamCaptureInvalidated);
  if (!capture || !is_external) return use(stream);
  session.context().capture(stream, {what, session.site(), {}, std::move(use)});
}

void record_event(Session& session, cudaEvent_t event, cudaStream_t handle, unsigned int flags) {
  require(flags <= cudaEventRecordExternal, "there are no such flags");
  const auto target = find(session, event);
  const sim::Stream stream = enter(session, handle);
  require(stream.device == target->device, "the event and the stream are of different devices",
          cudaErrorInvalidResourceHandle);
  use_event(session, stream, flags == cudaEventRecordExternal, "event record",
            [&session, target](sim::Stream on) { target->record(session.context().record(on)); });
}

// These two are for a host sync or a query.
sim::Stream enter_to_wait(Session& session, cudaStream_t handle) {
  const sim::Stream stream = enter(session, handle);
  session.context().refuse_if_capturing(
      stream, "the CPU waits for a stream that captures a graph, or queries it");
  refuse_unsafe_call(session, "a wait or a query for a stream");
  return stream;
}

sim::Event point_to_wait_for(Session& session, cudaEvent_t handle) {
  sim::Event point = find(session, handle)->last().point;
  // The context refuses a captured event, which has a code of its own.
  if (!sim::is_captured(point)) refuse_unsafe_call(session, "a wait or a query for an event");
  return point;
}

// On a GPU, an exception that leaves a host function would end the process.
void call_back(Session& session, const std::function<void()>& function) {
  try {
    function();
  } catch (const std::exception& error) {
    const std::string text = std::string("a host function threw: ") + error.what();
    session.fail(sim::FindingKind::rank_failed, Caller::current().device, text);
    throw Error(cudaErrorLaunchFailure, text);
  }
}

cudaError_t readiness(Session& session, const sim::Event& point) {
  return session.context().query(point) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return guarded(__func__, [&](Session& s) { create_stream(s, stream, cudaStreamDefault); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned int flags) {
  return guarded(__func__, [&](Session& s) { create_stream(s, stream, flags); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned int flags,
                                         int /*priority*/) {
  return guarded(__func__, [&](Session& s) { create_stream(s, stream, flags); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return guarded(__func__, [&](Session& session) {
    const sim::Stream gone = session.find_stream(stream, Caller::current().device);
    session.destroy_stream(stream);
    abandon_capture(session, gone);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) { s.context().synchronize(enter_to_wait(s, stream)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) {
    return readiness(s, s.context().record(enter_to_wait(s, stream)));
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return guarded(__func__, [&](Session& session) {
    require(flags <= cudaEventWaitExternal, "there are no such flags");
    const auto wait = [&session, source = find(session, event)](sim::Stream on) {
      session.context().wait(on, source->last().point);
    };
    use_event(session, enter(session, stream), flags == cudaEventWaitExternal, "event wait", wait);
  });
}

// Host functions run on the calling thread, once the stream's earlier work is done.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return guarded(__func__, [&](Session& session) {
    require(function != nullptr, "the function is null");
    const auto run = [&session, function, data](sim::Stream on) {
      session.context().catch_up(on);
      call_back(session, [&] { function(data); });
    };
    const sim::Stream on = enter(session, stream);
    if (!session.context().capture_info(on)) return run(on);
    session.context().capture(on, {"host function", session.site(), {}, run});
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned int flags) {
  return guarded(__func__, [&](Session& session) {
    require(callback != nullptr && flags == 0, "the callback is null, or the flags are not 0");
    const sim::Stream on = enter(session, stream);
    session.context().refuse_if_capturing(on,
                                          "a graph cannot hold a callback: use cudaLaunchHostFunc");
    session.context().catch_up(on);
    call_back(session, [&] { callback(stream, cudaSuccess, data); });
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return guarded(__func__, [&](Session& s) { create_event(s, event, cudaEventDefault); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return guarded(__func__, [&](Session& s) { create_event(s, event, flags); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return guarded(__func__, [&](Session& session) {
    require(session.parts.get<Events>().take(event) != nullptr, kNoEvent,
            cudaErrorInvalidResourceHandle);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) { record_event(s, event, stream, 0); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned int flags) {
  return guarded(__func__, [&](Session& s) { record_event(s, event, stream, flags); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return guarded(__func__, [&](Session& s) { return readiness(s, point_to_wait_for(s, event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return guarded(__func__,
                 [&](Session& s) { s.context().synchronize(point_to_wait_for(s, event)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return guarded(__func__, [&](Session& session) {
    const Event::Record first = find(session, start)->last();
    const Event::Record last = find(session, end)->last();
    if (!first.time || !last.time || !find(session, start)->timed || !find(session, end)->timed) {
      throw Error(cudaErrorInvalidResourceHandle, "both events must be recorded, with timing");
    }
    output(milliseconds) =
        std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
    sim::Event both = first.point;
    both.include(last.point);
    return readiness(session, both);
  });
}
