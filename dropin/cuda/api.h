#pragma once

// The C boundary of the CUDA runtime stand-in: no exception crosses it.

#include <cuda_runtime.h>

#include <string>

#include "manyrank/dropin/session.h"
#include "on_card.h"

namespace manyrank::cuda {

using dropin::Caller;
using dropin::Session;

struct Error : std::runtime_error {
  Error(cudaError_t code, const std::string& text) : runtime_error(text), code(code) {}
  cudaError_t code;
};

inline void require(bool holds, const char* text, cudaError_t code = cudaErrorInvalidValue) {
  if (!holds) throw Error(code, text);
}

template <typename T>
T& output(T* pointer) {
  require(pointer != nullptr, "an output pointer is null");
  return *pointer;
}

int checked_device(const Session& session, int device);

inline sim::Stream enter(Session& session, cudaStream_t stream) {
  return session.enter_stream(stream, Caller::current().device);
}

// Prints and reports the exception being handled, keeps it as the thread's last error, and returns
// its code.
cudaError_t translate_exception(const char* function) noexcept;

// Runs the body of a C function, which may take the Session and may return a code. It must be
// inlined, so that the return address is that of the user's call.
template <typename Body>
[[gnu::always_inline]] inline cudaError_t guarded(const char* function, const Body& body) noexcept {
  try {
    Caller& caller = Caller::current();
    caller.return_address = __builtin_return_address(0);
    caller.named_rank = -1;
    const OnCard on_card;
    if constexpr (std::is_invocable_v<Body>) {
      body();
    } else if constexpr (std::is_void_v<std::invoke_result_t<Body, Session&>>) {
      body(Caller::current().session());
    } else {
      return body(Caller::current().session());
    }
    return cudaSuccess;
  } catch (...) {
    return translate_exception(function);
  }
}

}  // namespace manyrank::cuda
