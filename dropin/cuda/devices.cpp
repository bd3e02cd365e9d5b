#include <fmt/format.h>

#include <set>

#include "api.h"
#include "captures.h"

using namespace manyrank::cuda;

namespace {

struct PeerAccess {
  std::mutex mutex;
  std::set<std::pair<int, int>> enabled;
};

cudaDeviceProp properties_of(Session& session, int device) {
  cudaDeviceProp properties{};
  std::string_view("manyrank virtual GPU").copy(properties.name, sizeof(properties.name));
  properties.uuid.bytes[14] = static_cast<char>(session.context().node());
  properties.pciBusID = session.context().physical(checked_device(session, device));
  properties.uuid.bytes[15] = static_cast<char>(properties.pciBusID + 1);
  properties.totalGlobalMem = session.context().topology().device_memory;
  properties.sharedMemPerBlock = 49152;
  properties.regsPerBlock = 65536;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.major = session.profile().architecture / 10;
  properties.minor = session.profile().architecture % 10;
  properties.multiProcessorCount = 132;
  properties.canMapHostMemory = properties.unifiedAddressing = 1;
  return properties;
}

int attribute_of(const cudaDeviceProp& properties, int attribute) {
  const std::map<int, int> known{{cudaDevAttrMaxThreadsPerBlock, properties.maxThreadsPerBlock},
                                 {cudaDevAttrWarpSize, properties.warpSize},
                                 {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
                                 {cudaDevAttrCanMapHostMemory, properties.canMapHostMemory},
                                 {cudaDevAttrPciBusId, properties.pciBusID},
                                 {cudaDevAttrPciDeviceId, properties.pciDeviceID},
                                 {cudaDevAttrUnifiedAddressing, properties.unifiedAddressing},
                                 {cudaDevAttrPciDomainId, properties.pciDomainID},
                                 {cudaDevAttrComputeCapabilityMajor, properties.major},
                                 {cudaDevAttrComputeCapabilityMinor, properties.minor}};
  if (known.contains(attribute)) return known.at(attribute);
  throw Error(cudaErrorInvalidValue, fmt::format("attribute {} is not simulated", attribute));
}

void synchronize_current_device(Session& session) {
  refuse_unsafe_call(session, "a wait for a device");
  session.context().synchronize_device(Caller::current().device);
}

}  // namespace

int manyrank::cuda::checked_device(const Session& session, int device) {
  if (session.has_device(device)) return device;
  throw Error(cudaErrorInvalidDevice, fmt::format("there is no device {} on this node", device));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return guarded(__func__, [&] { output(version) = CUDART_VERSION; });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return guarded(__func__, [&] { output(version) = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return guarded(__func__, [&] {
    output(count) = 0;
    *count = Caller::current().session().context().topology().devices_per_node;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return guarded(__func__,
                 [&](Session& /*session*/) { output(device) = Caller::current().device; });
}

cudaError_t cudaSetDevice(int device) {
  return guarded(__func__, [&](Session& session) {
    Caller::current().device = checked_device(session, device);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return guarded(__func__,
                 [&](Session& session) { output(properties) = properties_of(session, device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const int number = attribute;
  return guarded(__func__, [&](Session& session) {
    output(value) = attribute_of(properties_of(session, device), number);
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return guarded(__func__, [&](Session& session) {
    require(text != nullptr && size > 0, "there is no room for the text");
    *fmt::format_to_n(text, size - 1, "0000:{:02X}:00.0", properties_of(session, device).pciBusID)
         .out = 0;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return guarded(__func__, [&](Session& session) {
    output(can) = checked_device(session, device) != checked_device(session, peer) ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
  return guarded(__func__, [&](Session& session) {
    const int device = Caller::current().device;
    require(flags == 0, "the flags must be 0");
    require(checked_device(session, peer) != device, "a device is not its own peer",
            cudaErrorInvalidDevice);
    auto& access = session.parts.get<PeerAccess>();
    const std::lock_guard lock(access.mutex);
    require(access.enabled.emplace(device, peer).second, "it is enabled already",
            cudaErrorPeerAccessAlreadyEnabled);
  });
}

cudaError_t cudaDeviceSynchronize() {
  return guarded(__func__, [](Session& s) { synchronize_current_device(s); });
}

cudaError_t cudaDeviceReset() {
  return guarded(__func__, [](Session& session) {
    synchronize_current_device(session);
    session.free_all_on(Caller::current().device);
  });
}
