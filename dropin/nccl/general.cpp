// Errors, the version and memory.

#include <array>
#include <cstdio>

#include "comm.h"
#include "manyrank/dropin/invalid_calls.h"
#include "manyrank/sim/graph.h"

using namespace manyrank::nccl;

namespace {

struct LastText {
  std::string text;
};

ncclResult_t code_of_exception(const char* function, std::string& text) {
  const auto say = [&](ncclResult_t code, const std::exception& error) {
    text = error.what();
    return code;
  };
  const auto reject = [&](ncclResult_t code, const std::exception& error) {
    manyrank::dropin::report_rejected_call(function, error.what());
    return say(code, error);
  };
  try {
    throw;
  } catch (const Error& error) {
    return reject(error.code, error);
  } catch (const manyrank::sim::JobAborted& error) {
    Caller::current().saw_abort = true;
    const bool is_usage = std::string_view(error.what()).starts_with("duplicate-device");
    return say(is_usage ? ncclInvalidUsage : ncclRemoteError, error);
  } catch (const manyrank::sim::CommunicatorError& error) {
    return say(ncclRemoteError, error);
  } catch (const manyrank::fakecomm::UnsupportedOrder& error) {
    return reject(ncclInvalidUsage, error);
  } catch (const manyrank::dropin::BadHandle& error) {
    return reject(ncclUnhandledCudaError, error);
  } catch (const manyrank::sim::CaptureError& error) {
    // NCCL itself checks that a group's streams are in one capture. CUDA refuses the rest.
    const bool is_usage = error.cause == manyrank::sim::CaptureError::Cause::isolation;
    return reject(is_usage ? ncclInvalidUsage : ncclUnhandledCudaError, error);
  } catch (const std::invalid_argument& error) {
    return reject(ncclInvalidArgument, error);
  } catch (const manyrank::dropin::NoDevices& error) {
    return say(ncclUnhandledCudaError, error);
  } catch (const manyrank::sim::OutOfMemory& error) {
    return say(ncclUnhandledCudaError, error);
  } catch (const std::exception& error) {
    manyrank::dropin::report_unexpected_exception(function, error.what());
    return say(ncclInternalError, error);
  } catch (...) {
    return ncclInternalError;
  }
}

}  // namespace

ncclResult_t manyrank::nccl::translate_exception(const char* function, OnError on_error) noexcept {
  Caller& caller = Caller::current();
  std::string& text = caller.parts.get<LastText>().text;
  const ncclResult_t code = code_of_exception(function, text);
  // After a finding, the report says why.
  if (!caller.saw_abort) (void)std::fprintf(stderr, "manyrank: %s: %s\n", function, text.c_str());
  if (on_error == OnError::spoil_group) OpenGroup::get().spoil(code);
  return code;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kTexts{
      "no error",
      "unhandled cuda error",
      "unhandled system error",
      "internal error",
      "invalid argument",
      "invalid usage",
      "remote error: a fault on demand, or a manyrank finding has ended the job",
      "NCCL operation in progress",
      "timeout"};
  const auto index = static_cast<std::size_t>(raw(result));
  return index < kTexts.size() ? kTexts[index] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return Caller::current().parts.get<LastText>().text.c_str();
}

ncclResult_t ncclGetVersion(int* version) {
  return guarded_alone(__func__, [&] {
    const Session* const own = Caller::current().rank_session;
    output(version) = own != nullptr ? own->profile().version
                                     : manyrank::fakecomm::Profile::from_environment().version;
  });
}

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return guarded_alone(__func__, [&] {
    void*& result = output(pointer);
    result = session().allocate(Session::Kind::device, Caller::current().device, size);
  });
}

ncclResult_t ncclMemFree(void* pointer) {
  return guarded_alone(__func__, [&] {
    if (pointer == nullptr) return;
    const auto block = session().find(pointer);
    if (!block || block->begin != pointer) {
      throw Error(ncclUnhandledCudaError, "this is not the start of a live block");
    }
    session().context().synchronize(session().context().record_device(block->device));
    session().free(*block);
  });
}

// Lets `manyrank conform` tell this library from the real one.
extern "C" void manyrank_stands_in() {}
