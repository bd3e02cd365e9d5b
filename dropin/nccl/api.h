#pragma once

// The C boundary of libnccl: no exception crosses it.

#include <fmt/format.h>
#include <nccl.h>

#include <cstring>
#include <string>

#include "manyrank/dropin/session.h"

namespace manyrank::nccl {

using dropin::Caller;
using dropin::Session;

struct Error : std::runtime_error {
  Error(ncclResult_t code, const std::string& text) : runtime_error(text), code(code) {}
  ncclResult_t code;
};

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> text, Args&&... args) {
  if (!holds) throw Error(ncclInvalidArgument, fmt::format(text, std::forward<Args>(args)...));
}

template <typename T>
T& output(T* pointer) {
  require(pointer != nullptr, "an output pointer is null");
  return *pointer;
}

// A C caller may pass any int as an enum, which C++ may not read as that enum.
template <typename Enum>
int raw(const Enum& value) {
  int number = 0;
  std::memcpy(&number, &value, sizeof(number));
  return number;
}

inline Session& session() { return Caller::current().session(); }

// Only a call that a group would take spoils the open group when it fails. A question does not.
enum class OnError : std::uint8_t { spoil_group, keep_group };

// Prints and reports the exception being handled, keeps its text, and returns its code.
ncclResult_t translate_exception(const char* function, OnError on_error) noexcept;

// Runs the body of a C function, which may return a code. It must be inlined, so that the return
// address is that of the user's call.
template <typename Body>
[[gnu::always_inline]] inline ncclResult_t guarded(
    const char* function, const Body& body, OnError on_error = OnError::spoil_group) noexcept {
  try {
    Caller& caller = Caller::current();
    caller.return_address = __builtin_return_address(0);
    caller.named_rank = -1;
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (...) {
    return translate_exception(function, on_error);
  }
}

// The same for a function that is no part of a group.
template <typename Body>
[[gnu::always_inline]] inline ncclResult_t guarded_alone(const char* function,
                                                         const Body& body) noexcept {
  return guarded(function, body, OnError::keep_group);
}

}  // namespace manyrank::nccl
