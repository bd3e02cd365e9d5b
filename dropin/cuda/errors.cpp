#include <array>
#include <cstdio>

#include "api.h"
#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/sim/graph.h"

namespace manyrank::cuda {
namespace {

struct LastError {
  cudaError_t code = cudaSuccess;
};

struct Description {
  cudaError_t code;
  const char* name;
  const char* text;
};

constexpr std::array<Description, 24> kDescriptions{{
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInitializationError, "cudaErrorInitializationError", "initialization error"},
    {cudaErrorInvalidMemcpyDirection, "cudaErrorInvalidMemcpyDirection", "invalid copy direction"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no device (set MANYRANK_DEVICES)"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorIllegalState, "cudaErrorIllegalState",
     "the operation cannot be performed in the present state"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorPeerAccessAlreadyEnabled, "cudaErrorPeerAccessAlreadyEnabled",
     "peer access is already enabled"},
    {cudaErrorLaunchFailure, "cudaErrorLaunchFailure", "a manyrank finding has ended the job"},
    {cudaErrorNotSupported, "cudaErrorNotSupported", "not supported on manyrank's CPU devices"},
    {cudaErrorStreamCaptureUnsupported, "cudaErrorStreamCaptureUnsupported",
     "operation not permitted when stream is capturing"},
    {cudaErrorStreamCaptureInvalidated, "cudaErrorStreamCaptureInvalidated",
     "operation failed due to a previous error during capture"},
    {cudaErrorStreamCaptureMerge, "cudaErrorStreamCaptureMerge",
     "operation would result in a merge of separate capture sequences"},
    {cudaErrorStreamCaptureUnmatched, "cudaErrorStreamCaptureUnmatched",
     "capture was not ended in the same stream as it began"},
    {cudaErrorStreamCaptureUnjoined, "cudaErrorStreamCaptureUnjoined",
     "capturing stream has unjoined work"},
    {cudaErrorStreamCaptureIsolation, "cudaErrorStreamCaptureIsolation",
     "dependency created on uncaptured work in another stream"},
    {cudaErrorStreamCaptureImplicit, "cudaErrorStreamCaptureImplicit",
     "operation would make the legacy stream depend on a capturing blocking stream"},
    {cudaErrorCapturedEvent, "cudaErrorCapturedEvent",
     "operation not permitted on an event last recorded in a capturing stream"},
    {cudaErrorStreamCaptureWrongThread, "cudaErrorStreamCaptureWrongThread",
     "the capture was begun by another thread"},
    {cudaErrorGraphExecUpdateFailure, "cudaErrorGraphExecUpdateFailure",
     "the executable graph cannot be updated with this graph"},
    {cudaErrorUnknown, "cudaErrorUnknown", "unknown error"},
}};

const Description& describe(cudaError_t code) {
  for (const Description& description : kDescriptions) {
    if (description.code == code) return description;
  }
  return kDescriptions.back();
}

// In the order of CaptureError::Cause.
constexpr std::array kCaptureCodes{cudaErrorIllegalState,
                                   cudaErrorStreamCaptureUnsupported,
                                   cudaErrorStreamCaptureInvalidated,
                                   cudaErrorStreamCaptureMerge,
                                   cudaErrorStreamCaptureUnmatched,
                                   cudaErrorStreamCaptureUnjoined,
                                   cudaErrorStreamCaptureIsolation,
                                   cudaErrorStreamCaptureImplicit,
                                   cudaErrorCapturedEvent};

cudaError_t& last_error() { return Caller::current().parts.get<LastError>().code; }

}  // namespace

cudaError_t translate_exception(const char* function) noexcept {
  const auto say = [&](cudaError_t code, const std::exception& error) {
    (void)std::fprintf(stderr, "manyrank: %s: %s\n", function, error.what());
    return last_error() = code;
  };
  const auto reject = [&](cudaError_t code, const std::exception& error) {
    dropin::report_rejected_call(function, error.what());
    return say(code, error);
  };
  try {
    throw;
  } catch (const Error& error) {
    // Correct programs enable peer access twice, and ignore this code.
    if (error.code == cudaErrorPeerAccessAlreadyEnabled) return say(error.code, error);
    // They also try an update, and make a new executable graph if it fails.
    if (error.code == cudaErrorGraphExecUpdateFailure) return last_error() = error.code;
    return reject(error.code, error);
  } catch (const sim::CaptureError& error) {
    return reject(kCaptureCodes.at(static_cast<std::size_t>(error.cause)), error);
  } catch (const sim::JobAborted&) {  // the report says why
    Caller::current().saw_abort = true;
    return last_error() = cudaErrorLaunchFailure;
  } catch (const sim::OutOfMemory& error) {
    return say(cudaErrorMemoryAllocation, error);
  } catch (const dropin::NoDevices& error) {
    return say(cudaErrorNoDevice, error);
  } catch (const dropin::BadHandle& error) {
    return reject(cudaErrorInvalidResourceHandle, error);
  } catch (const std::invalid_argument& error) {
    return reject(cudaErrorUnknown, error);
  } catch (const std::exception& error) {
    dropin::report_unexpected_exception(function, error.what());
    return say(cudaErrorUnknown, error);
  } catch (...) {
    return last_error() = cudaErrorUnknown;
  }
}

}  // namespace manyrank::cuda

const char* cudaGetErrorName(cudaError_t error) { return manyrank::cuda::describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return manyrank::cuda::describe(error).text; }
cudaError_t cudaGetLastError() { return std::exchange(manyrank::cuda::last_error(), cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return manyrank::cuda::last_error(); }
