// The rest of libcudart's symbols, so that any program loads. In the C calling convention a
// function may ignore its arguments, so none of these declares them.

#include "api.h"

using namespace manyrank::cuda;

namespace {

void refuse() { throw Error(cudaErrorNotSupported, "manyrank's CPU devices do not simulate this"); }

void refuse_building() {
  throw Error(cudaErrorNotSupported,
              "a graph cannot be built node by node: record it with cudaStreamBeginCapture");
}

// Few programs check a launch for errors, so this one is a finding too.
void refuse_launch(Session& session) {
  const char* const text = "a device kernel cannot run on manyrank's CPU devices";
  session.fail(manyrank::sim::FindingKind::rank_failed, Caller::current().device, text);
  throw Error(cudaErrorNotSupported, text);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): these are nvcc's names
extern "C" {

#define REFUSED(name) \
  cudaError_t name() { return guarded(#name, refuse); }
#define BY_NODE(name) \
  cudaError_t name() { return guarded(#name, refuse_building); }
#define LAUNCH(name) \
  cudaError_t name() { return guarded(#name, refuse_launch); }
#include "unsupported.def"

// What nvcc's generated code calls when a program starts. The kernels that it registers never run.
void** __cudaRegisterFatBinary() {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaRegisterHostVar() {}
void __cudaRegisterManagedVar() {}
void __cudaRegisterUnifiedTable() {}
char __cudaInitModule() { return 1; }
}
// NOLINTEND(bugprone-reserved-identifier)
