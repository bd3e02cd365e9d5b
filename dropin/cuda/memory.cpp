// Copies and memsets run at once, like tensor ops, and wait only for transfers of the same bytes.

#include <fmt/format.h>

#include <array>
#include <cstring>

#include "api.h"
#include "captures.h"

using namespace manyrank::cuda;
namespace sim = manyrank::sim;
using Kind = Session::Kind;

namespace {

void allocate(Session& session, void** pointer, Kind kind, std::size_t size) {
  output(pointer) = nullptr;
  refuse_unsafe_call(session, "an allocation");
  *pointer = session.allocate(kind, Caller::current().device, size);
}

// The stream of cudaMallocAsync or cudaFreeAsync.
sim::Stream enter_pool(Session& session, cudaStream_t handle) {
  const sim::Stream stream = enter(session, handle);
  if (!session.context().capture_info(stream)) return stream;
  const char* const text =
      "manyrank does not simulate memory that a graph allocates or frees: allocate before the "
      "capture, and free after the last launch";
  invalidate_capture(session, stream, text);
  throw Error(cudaErrorNotSupported, text);
}

void release(Session& session, void* pointer, bool pinned, std::optional<sim::Stream> pool = {}) {
  if (pointer == nullptr) return;
  const auto block = session.find(pointer);
  if (!block || block->begin != pointer || (block->kind == Kind::pinned) != pinned) {
    throw Error(cudaErrorInvalidValue, "this is not the start of a live block of that kind");
  }
  if (!pool) {
    refuse_unsafe_call(session, "a free");
    session.context().synchronize(session.context().record_device(block->device));
  }
  session.free(*block, pool);
}

void check_range(Session& session, const void* pointer, std::size_t size, bool on_device) {
  require(pointer != nullptr, "a pointer is null");
  const auto block = session.find(pointer);
  require(block || !on_device, "a pointer is not to live device memory");
  if (block && size > block->room_from(pointer)) {
    throw Error(cudaErrorInvalidValue,
                fmt::format("{} bytes are asked for, but the block ends after {}", size,
                            block->room_from(pointer)));
  }
}

void copy(Session& session, void* to, const void* from, std::size_t size, int kind,
          cudaStream_t handle, bool blocks) {
  require(kind >= 0 && kind <= cudaMemcpyDefault, "there is no such direction",
          cudaErrorInvalidMemcpyDirection);
  const sim::Stream stream = enter(session, handle);
  if (size == 0) return;
  check_range(session, to, size,
              kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
  check_range(session, from, size,
              kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
  // A copy to pageable memory holds the host even if it is called asynchronous.
  const auto target = session.find(to);
  const auto source = session.find(from);
  const bool within_devices =
      target && source && target->kind == Kind::device && source->kind == Kind::device;
  const bool holds_host =
      (!target || (blocks && !within_devices)) && !session.context().capture_info(stream);
  if (blocks && holds_host) refuse_unsafe_call(session, "a synchronous copy");
  // CUDA runs a synchronous copy between two devices after their earlier work, and before the rest.
  const auto order_devices = [&] {
    if (blocks && within_devices && source->device != target->device)
      session.order_devices({stream.device, source->device, target->device});
  };
  order_devices();
  if (holds_host) session.context().synchronize(stream);
  const std::array<sim::Access, 2> accesses{
      {{sim::address_of(from), size, false}, {sim::address_of(to), size, true}}};
  run_or_capture(session, stream, "memcpy", accesses, [=] { std::memmove(to, from, size); });
  order_devices();
  if (holds_host) session.context().synchronize(stream);
}

void copy_between(Session& session, void* to, int to_device, const void* from, int from_device,
                  std::size_t size, cudaStream_t stream, bool blocks) {
  const std::initializer_list<int> devices{Caller::current().device,
                                           checked_device(session, to_device),
                                           checked_device(session, from_device)};
  // cudaMemcpyPeer orders the devices that it names, wherever the memory is.
  if (blocks) session.order_devices(devices);
  copy(session, to, from, size, cudaMemcpyDeviceToDevice, stream, false);
  if (blocks) session.order_devices(devices);
}

void fill(Session& session, void* pointer, int value, std::size_t size, cudaStream_t handle) {
  const sim::Stream stream = enter(session, handle);
  if (size == 0) return;
  check_range(session, pointer, size, true);
  const sim::Access access{sim::address_of(pointer), size, true};
  run_or_capture(session, stream, "memset", {&access, 1},
                 [=] { std::memset(pointer, value, size); });
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return guarded(__func__, [&](Session& s) { allocate(s, pointer, Kind::device, size); });
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return guarded(__func__,
                 [&](Session& s) { output(pointer) = s.allocate(enter_pool(s, stream), size); });
}

cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned int /*flags*/) {
  return guarded(__func__, [&](Session& s) { allocate(s, pointer, Kind::managed, size); });
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return guarded(__func__, [&](Session& s) { allocate(s, pointer, Kind::pinned, size); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned int /*flags*/) {
  return guarded(__func__, [&](Session& s) { allocate(s, pointer, Kind::pinned, size); });
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned int /*flags*/) {
  return guarded(__func__, [&](Session& session) {
    const auto block = session.find(on_host);
    require(block && block->kind == Kind::pinned, "this is not pinned memory");
    output(on_device) = on_host;
  });
}

cudaError_t cudaFree(void* pointer) {
  return guarded(__func__, [&](Session& s) { release(s, pointer, false); });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return guarded(__func__, [&](Session& session) {
    release(session, pointer, false, enter_pool(session, stream));
  });
}

cudaError_t cudaFreeHost(void* pointer) {
  return guarded(__func__, [&](Session& s) { release(s, pointer, true); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return guarded(__func__, [&](Session& session) {
    const int device = Caller::current().device;
    if (total != nullptr) *total = session.context().topology().device_memory;
    if (free == nullptr) return;
    *free = session.context().with_memory([&](auto& memory) { return memory.available(device); });
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return guarded(__func__, [&](Session& session) {
    void* const same = const_cast<void*>(pointer);
    output(attributes) = {cudaMemoryTypeUnregistered, -2, nullptr, same};
    if (const auto block = session.find(pointer)) {
      constexpr std::array kTypes{cudaMemoryTypeDevice, cudaMemoryTypeManaged, cudaMemoryTypeHost};
      *attributes = {kTypes.at(static_cast<std::size_t>(block->kind)), block->device, same,
                     block->kind == Kind::device ? nullptr : same};
    }
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return guarded(__func__, [&](Session& s) { copy(s, to, from, size, kind, nullptr, true); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) { copy(s, to, from, size, kind, stream, false); });
}

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t size) {
  return guarded(__func__, [&](Session& s) {
    copy_between(s, to, to_device, from, from_device, size, nullptr, true);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) {
    copy_between(s, to, to_device, from, from_device, size, stream, false);
  });
}

cudaError_t cudaMemset(void* pointer, int value, size_t size) {
  return guarded(__func__, [&](Session& s) { fill(s, pointer, value, size, nullptr); });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  return guarded(__func__, [&](Session& s) { fill(s, pointer, value, size, stream); });
}
