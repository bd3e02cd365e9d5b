#include <chrono>
#include <functional>

#include "api.h"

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
  return guarded(__func__, [&](Session& s) { s.destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) { s.context().synchronize(enter(s, stream)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return guarded(__func__,
                 [&](Session& s) { return readiness(s, s.context().record(enter(s, stream))); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int /*flags*/) {
  return guarded(__func__, [&](Session& s) {
    s.context().wait(enter(s, stream), find(s, event)->last().point);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return guarded(__func__, [&](Session& session) {
    enter(session, stream);
    output(status) = cudaStreamCaptureStatusNone;
  });
}

// Host functions run on the calling thread, once the stream's earlier work is done.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return guarded(__func__, [&](Session& session) {
    require(function != nullptr, "the function is null");
    session.context().catch_up(enter(session, stream));
    call_back(session, [&] { function(data); });
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned int flags) {
  return guarded(__func__, [&](Session& session) {
    require(callback != nullptr && flags == 0, "the callback is null, or the flags are not 0");
    session.context().catch_up(enter(session, stream));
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
  return guarded(__func__, [&](Session& session) {
    const auto target = find(session, event);
    const sim::Stream on = enter(session, stream);
    require(on.device == target->device, "the event and the stream are of different devices",
            cudaErrorInvalidResourceHandle);
    target->record(session.context().record(on));
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return guarded(__func__, [&](Session& s) { return readiness(s, find(s, event)->last().point); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return guarded(__func__,
                 [&](Session& s) { s.context().synchronize(find(s, event)->last().point); });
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
