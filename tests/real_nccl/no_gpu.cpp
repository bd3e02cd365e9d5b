// Takes the place of the GPUs under a real libnccl, so that its host code runs and no kernel does.
//
// libnccl has the CUDA runtime linked in, so library.py points each of its functions at the
// `runtime_` one here, or at succeed(). The runtime then hands out the `driver_` functions. This
// library also has NVML's name, so NCCL's dlopen finds it. Every GPU is an H100.

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace {

constexpr int kGpus = 8;
constexpr int kFirstBus = 0x80;  // as in machines.py
constexpr std::size_t kGranularity = std::size_t{2} << 20U;
constexpr int kNvmlNotSupported = 3;

// As cudaDeviceAttr and CUdevice_attribute number them.
enum Attribute : std::uint8_t {
  multiprocessors = 16,
  major = 75,
  most_shared_memory = 97,
  has_virtual_memory = 102,
  has_rdma = 116,
  has_multicast = 132,
};

// The start of every version of ncclNetProperties_t, up to its virtual devices.
struct NetProperties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int pointer_kinds;
  int registers_globally;
  int must_flush;
  int megabits;
  int port;
  float latency;
  int most_connections;
  int most_receives;
  int device_type;
  int device_version;
  int parts;
  int first_part;
};

struct Mapping {
  std::size_t size = 0;
  std::uint64_t file = 0;
};

struct State {
  std::mutex mutex;
  std::map<std::uintptr_t, Mapping> mappings;
  std::array<std::deque<std::string>, kGpus> launches;  // the arguments of each
  bool has_nvls = false;
  int network_cards = 0;
};

State& state() {
  static auto* const instance = new State();  // NCCL's threads outlive exit()
  return *instance;
}

thread_local int current_device = 0;

// Pages that are never touched cost nothing, so nothing is freed.
int reserve(void** pointer, std::size_t size) {
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

int make_handle(void** handle) {
  *handle = new char;
  return 0;
}

template <typename T, typename Value>
int answer(T* place, Value value) {
  if (place != nullptr) *place = static_cast<T>(value);
  return 0;
}

int copy(void* to, const void* from, std::size_t size) {
  std::memcpy(to, from, size);
  return 0;
}

int attribute_value(int attribute) {
  const std::map<int, int> values{
      {multiprocessors, 132},  {major, 9},    {most_shared_memory, 232448},
      {has_virtual_memory, 1}, {has_rdma, 1}, {has_multicast, state().has_nvls ? 1 : 0}};
  return values.contains(attribute) ? values.at(attribute) : 0;
}

std::pair<std::uintptr_t, Mapping> mapping_at(std::uintptr_t address) {
  const std::lock_guard lock(state().mutex);
  const auto after = state().mappings.upper_bound(address);
  if (after == state().mappings.begin()) return {};
  return *std::prev(after);
}

void wait_briefly(int socket) {
  pollfd waiting{.fd = socket, .events = POLLIN};
  poll(&waiting, 1, 2);
}

}  // namespace

extern "C" {

// For library.py.

int succeed() { return 0; }

void configure(int has_nvls, int network_cards) {
  state().has_nvls = has_nvls != 0;
  state().network_cards = network_cards;
}

// Overwrites the start of a function with "mov rax, target; jmp rax". Returns 0 if it could.
int redirect(unsigned char* function, void* target) {
  std::array<unsigned char, 12> code{0x48, 0xB8, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xE0};
  std::memcpy(&code[2], static_cast<void*>(&target), sizeof(target));
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(function) % getpagesize();
  if (mprotect(function - offset, offset + code.size(), PROT_READ | PROT_WRITE | PROT_EXEC) != 0) {
    return -1;
  }
  return copy(function, code.data(), code.size());
}

// Moves the arguments of the device's oldest launch into 4 KiB. False if there is none.
bool take_launch(int device, char* arguments) {
  const std::lock_guard lock(state().mutex);
  std::deque<std::string>& launches = state().launches.at(device);
  if (launches.empty()) return false;
  launches.front().copy(arguments, 4096);
  launches.pop_front();
  return true;
}

// In place of the C library's. NCCL spins on these, and would starve the threads that it waits for.

ssize_t patient_recv(int socket, void* data, std::size_t size, int flags) {
  wait_briefly(socket);
  return recvfrom(socket, data, size, flags, nullptr, nullptr);
}

int patient_accept(int socket, sockaddr* address, socklen_t* size) {
  wait_briefly(socket);
  return accept4(socket, address, size, 0);
}

// NCCL's socket transport, made to list network cards that reach the GPUs' memory.

int count_network_cards(int* count) { return answer(count, state().network_cards); }

int describe_network_card(int card, NetProperties* properties) {
  *properties = {.name = strdup(("mlx5_" + std::to_string(card)).c_str()),
                 .guid = static_cast<std::uint64_t>(card) + 1,
                 .pointer_kinds = 3,
                 .megabits = 400000,
                 .port = 1,
                 .most_connections = 131072,
                 .most_receives = 8,
                 .parts = 1,
                 .first_part = card};
  return 0;
}

// The runtime.

int runtime_cudaSetDevice(int device) {
  return device >= 0 && device < kGpus ? answer(&current_device, device) : cudaErrorInvalidDevice;
}
int runtime_cudaGetDevice(int* device) { return answer(device, current_device); }
int runtime_cudaGetDeviceCount(int* count) { return answer(count, kGpus); }
int runtime_cudaDriverGetVersion(int* version) { return answer(version, 13000); }
int runtime_cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
const char* runtime_cudaGetErrorString(int /*error*/) { return "there is no GPU"; }
int runtime_cudaDeviceCanAccessPeer(int* can) { return answer(can, 1); }
int runtime_cudaDeviceGetAttribute(int* value, int attribute) {
  return answer(value, attribute_value(attribute));
}
int runtime_cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return std::snprintf(text, size, "0000:%02x:00.0", kFirstBus + device) < 0 ? 1 : 0;
}
int runtime_cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->uuid.bytes[0] = static_cast<char>(device + 1);
  properties->major = attribute_value(major);
  properties->totalGlobalMem = std::size_t{80} << 30U;
  return 0;
}
int runtime_cudaPointerGetAttributes(cudaPointerAttributes* attributes) {
  attributes->type = cudaMemoryTypeDevice;
  attributes->device = current_device;
  return 0;
}
int runtime_cudaMalloc(void** pointer, std::size_t size) { return reserve(pointer, size); }
int runtime_cudaHostAlloc(void** pointer, std::size_t size) { return reserve(pointer, size); }
int runtime_cudaMallocAsync(void** pointer, std::size_t size) { return reserve(pointer, size); }
int runtime_cudaMallocFromPoolAsync(void** pointer, std::size_t size) {
  return reserve(pointer, size);
}
int runtime_cudaHostGetDevicePointer(void** pointer, void* host) { return answer(pointer, host); }
int runtime_cudaMemcpy(void* to, const void* from, std::size_t size) {
  return copy(to, from, size);
}
int runtime_cudaMemcpyAsync(void* to, const void* from, std::size_t size) {
  return copy(to, from, size);
}
int runtime_cudaStreamCreateWithFlags(void** stream) { return make_handle(stream); }
int runtime_cudaEventCreate(void** event) { return make_handle(event); }
int runtime_cudaEventCreateWithFlags(void** event) { return make_handle(event); }
int runtime_cudaMemPoolCreate(void** pool) { return make_handle(pool); }
int runtime_cudaGetFuncBySymbol(void** function, void* symbol) { return answer(function, symbol); }
int runtime_cudaStreamIsCapturing(void* /*stream*/, int* status) { return answer(status, 0); }
int runtime_cudaStreamGetCaptureInfo(void* /*stream*/, int* status) { return answer(status, 0); }

int runtime_cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, std::uint64_t /*flags*/,
                                             int* status) {
  *function = dlsym(RTLD_DEFAULT, (std::string("driver_") + name).c_str());
  if (*function == nullptr) *function = reinterpret_cast<void*>(&succeed);
  return answer(status, 0);
}

// The driver. An allocation that can be shared is a file in memory, and its handle a descriptor.

int driver_cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int driver_cuCtxGetDevice(int* device) { return answer(device, current_device); }
int driver_cuCtxGetCurrent(std::uintptr_t* context) { return answer(context, current_device + 1); }
int driver_cuDeviceGetAttribute(int* value, int attribute) {
  return answer(value, attribute_value(attribute));
}
int driver_cuDeviceGetUuid(std::array<char, 16>* uuid, int device) {
  *uuid = {static_cast<char>(device + 1)};
  return 0;
}
int driver_cuMemGetAllocationGranularity(std::size_t* size) { return answer(size, kGranularity); }
int driver_cuMulticastGetGranularity(std::size_t* size) { return answer(size, kGranularity); }
int driver_cuMemAddressReserve(void** pointer, std::size_t size) { return reserve(pointer, size); }
int driver_cuMemCreate(std::uint64_t* handle, std::size_t size) {
  const int file = memfd_create("device memory", MFD_CLOEXEC);
  *handle = file;
  return ftruncate(file, static_cast<off_t>(size));
}
// The second word of its properties is the size.
int driver_cuMulticastCreate(std::uint64_t* handle, const std::size_t* properties) {
  return driver_cuMemCreate(handle, properties[1]);
}
int driver_cuMemMap(void* pointer, std::size_t size, std::size_t offset, std::uint64_t handle) {
  const std::lock_guard lock(state().mutex);
  state().mappings[reinterpret_cast<std::uintptr_t>(pointer)] = {size, handle};
  const void* const mapped = mmap(pointer, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                                  static_cast<int>(handle), static_cast<off_t>(offset));
  return mapped == pointer ? 0 : 1;
}
int driver_cuMemExportToShareableHandle(int* file, int handle) { return answer(file, dup(handle)); }
int driver_cuMemImportFromShareableHandle(std::uint64_t* handle, int file) {
  return answer(handle, dup(file));
}
int driver_cuMemRetainAllocationHandle(std::uint64_t* handle, std::uintptr_t address) {
  return answer(handle, mapping_at(address).second.file);
}
int driver_cuMemGetAddressRange(std::uintptr_t* base, std::size_t* size, std::uintptr_t address) {
  answer(base, mapping_at(address).first);
  return answer(size, mapping_at(address).second.size);
}
// NCCL passes all arguments as one buffer, in pairs of a key and a value: its address, its size.
int driver_cuLaunchKernelEx(void* /*config*/, void* /*kernel*/, void** /*arguments*/,
                            void** extra) {
  const std::lock_guard lock(state().mutex);
  state()
      .launches.at(current_device)
      .emplace_back(static_cast<char*>(extra[1]), *static_cast<std::size_t*>(extra[3]));
  return 0;
}

// NVML. The handle of a GPU is its number plus 1.

int nvmlInit_v2() { return 0; }
const char* nvmlErrorString(int /*error*/) { return "there is no GPU"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, kGpus); }
int nvmlDeviceGetPciInfo() { return kNvmlNotSupported; }
int nvmlDeviceGetPciInfo_v3() { return kNvmlNotSupported; }
int nvmlDeviceGetHandleByIndex(unsigned index, std::intptr_t* gpu) {
  return answer(gpu, index + 1);
}
int nvmlDeviceGetHandleByPciBusId(const char* bus, std::intptr_t* gpu) {
  return answer(gpu, std::strtol(std::strchr(bus, ':') + 1, nullptr, 16) - kFirstBus + 1);
}
int nvmlDeviceGetCudaComputeCapability(std::intptr_t /*gpu*/, int* first, int* second) {
  *first = attribute_value(major);
  return answer(second, 0);
}
int nvmlDeviceGetP2PStatus(std::intptr_t /*gpu*/, std::intptr_t /*peer*/, int /*kind*/,
                           int* status) {
  return answer(status, 0);
}

}  // extern "C"
