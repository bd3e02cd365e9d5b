// libmanyrank_one_card comes before the real CUDA runtime, and makes one card look like a rank's
// node: every device is that card, and has a memory quota. Outside such a job it passes calls on.

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <cstdio>

#include "manyrank/dropin/session.h"

using manyrank::dropin::Caller;
using manyrank::dropin::Session;

namespace {

template <typename Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

#define MANYRANK_REAL(name) real<decltype(::name)>(#name)

// The runtime's header overloads this name with a template.
cudaError_t real_malloc(void** pointer, size_t size) {
  return real<cudaError_t(void**, size_t)>("cudaMalloc")(pointer, size);
}

bool is_folded() { return Caller::current().is_on_gpu(); }

template <typename Body>
[[gnu::always_inline]] inline cudaError_t with_session(const Body& body) noexcept {
  try {
    Caller::current().return_address = __builtin_return_address(0);
    return body(Caller::current().session());
  } catch (const manyrank::sim::OutOfMemory&) {
    return cudaErrorMemoryAllocation;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "manyrank: %s\n", error.what());
    return cudaErrorUnknown;
  }
}

// A device that the node lacks becomes one that the real runtime refuses.
int physical(int device) {
  if (!is_folded()) return device;
  const auto exists = [&](Session& session) {
    return session.has_device(device) ? cudaSuccess : cudaErrorInvalidDevice;
  };
  return with_session(exists) == cudaSuccess ? 0 : -1;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  const cudaError_t result = MANYRANK_REAL(cudaGetDeviceCount)(count);
  if (result != cudaSuccess || !is_folded()) return result;
  return with_session([&](Session& session) {
    *count = session.context().topology().devices_per_node;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  const cudaError_t result = MANYRANK_REAL(cudaSetDevice)(physical(device));
  if (result == cudaSuccess) Caller::current().device = device;
  return result;
}

cudaError_t cudaGetDevice(int* device) {
  const cudaError_t result = MANYRANK_REAL(cudaGetDevice)(device);
  if (result == cudaSuccess && is_folded()) *device = Caller::current().device;
  return result;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return MANYRANK_REAL(cudaGetDeviceProperties)(properties, physical(device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return MANYRANK_REAL(cudaDeviceGetAttribute)(value, attribute, physical(device));
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return MANYRANK_REAL(cudaDeviceGetPCIBusId)(text, size, physical(device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  const cudaError_t result =
      MANYRANK_REAL(cudaDeviceCanAccessPeer)(can, physical(device), physical(peer));
  if (result == cudaSuccess && is_folded()) *can = device != peer ? 1 : 0;
  return result;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
  if (is_folded() && physical(peer) == 0) return cudaSuccess;
  return MANYRANK_REAL(cudaDeviceEnablePeerAccess)(physical(peer), flags);
}

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t size) {
  return MANYRANK_REAL(cudaMemcpyPeer)(to, physical(to_device), from, physical(from_device), size);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return MANYRANK_REAL(cudaMemcpyPeerAsync)(to, physical(to_device), from, physical(from_device),
                                            size, stream);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (!is_folded() || pointer == nullptr) return real_malloc(pointer, size);
  return with_session([&](Session& session) {
    *pointer = session.allocate(Session::Kind::device, Caller::current().device, size);
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* pointer) {
  if (!is_folded()) return MANYRANK_REAL(cudaFree)(pointer);
  return with_session([&](Session& session) {
    const auto block = session.find(pointer);
    if (!block || block->begin != pointer) return MANYRANK_REAL(cudaFree)(pointer);
    session.free(*block);
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const cudaError_t result = MANYRANK_REAL(cudaMemGetInfo)(free, total);
  if (result != cudaSuccess || !is_folded()) return result;
  return with_session([&](Session& session) {
    const std::size_t left = session.context().with_memory(
        [](auto& memory) { return memory.available(Caller::current().device); });
    if (free != nullptr) *free = std::min(*free, left);
    if (total != nullptr) *total = std::min(*total, session.context().topology().device_memory);
    return cudaSuccess;
  });
}
