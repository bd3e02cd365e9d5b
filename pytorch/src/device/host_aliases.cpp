#include "device/host_aliases.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "device/allocator.h"
#include "device/footprint.h"

namespace manyrank::pytorch {

void require_dense(const at::Tensor& tensor, const std::string& op) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
      "manyrank's devices hold dense tensors only, so they cannot run ", op);
}

at::Tensor HostAliases::add_argument(const at::Tensor& tensor, bool is_mutable, Use use) {
  if (const auto known = positions_.find(tensor.unsafeGetTensorImpl())) {
    Argument& argument = arguments_[*known];
    argument.is_mutable |= is_mutable;
    argument.use = std::max(argument.use, use);
    argument.is_repeated = true;
    return argument.host;
  }
  at::Tensor host = tensor_over(host_storage(tensor.storage()), c10::DispatchKey::CPU, tensor);
  positions_.add(tensor.unsafeGetTensorImpl(), arguments_.size());
  positions_.add(host.unsafeGetTensorImpl(), arguments_.size());
  arguments_.push_back({tensor, host, is_mutable, use});
  return host;
}

// A kernel may resize an out= argument, which can move its bytes.
void HostAliases::write_back(c10::DeviceIndex device, Accesses& written) {
  for (const StoragePair& pair : storages_) {
    if (pair.host.data() == pair.device.data()) continue;
    pair.device.set_data_ptr_noswap(adopt(pair.host, pair.device.device().index(), site_));
    pair.device.set_nbytes(pair.host.nbytes());
  }
  for (const Argument& argument : arguments_) {
    if (!argument.is_mutable) continue;
    c10::TensorImpl* const impl = argument.device.unsafeGetTensorImpl();
    const at::Tensor& host = argument.host;
    const c10::Storage storage = device_storage(host.storage(), device, written);
    if (!storage.is_alias_of(impl->storage())) impl->set_storage_keep_dtype(storage);
    if (impl->sizes() != host.sizes() || impl->strides() != host.strides() ||
        impl->storage_offset() != host.storage_offset()) {
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      written.push_back(footprint_of(argument.device, true));
    }
  }
}

at::Tensor HostAliases::device_result(const at::Tensor& host, c10::DeviceIndex device,
                                      Accesses& written) {
  if (const auto known = positions_.find(host.unsafeGetTensorImpl())) {
    return arguments_[*known].device;
  }
  return tensor_over(device_storage(host.storage(), device, written), c10::DispatchKey::CUDA, host);
}

c10::Storage HostAliases::host_storage(const c10::Storage& device) {
  if (const auto known = positions_.find(device.unsafeGetStorageImpl())) {
    return storages_[*known].host;
  }
  c10::Storage host(c10::Storage::use_byte_size_t(), device.nbytes(),
                    c10::DataPtr(device.mutable_data(), c10::kCPU), c10::GetCPUAllocator(),
                    device.resizable());
  add_storages(device, host);
  return host;
}

c10::Storage HostAliases::device_storage(const c10::Storage& host, c10::DeviceIndex device,
                                         Accesses& written) {
  if (const auto known = positions_.find(host.unsafeGetStorageImpl())) {
    return storages_[*known].device;
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, device, site_),
                       device_allocator(), /*resizable=*/true);
  add_storages(storage, host);
  written.push_back({sim::address_of(storage.data()), storage.nbytes(), true});
  return storage;
}

void HostAliases::add_storages(const c10::Storage& device, const c10::Storage& host) {
  positions_.add(device.unsafeGetStorageImpl(), storages_.size());
  positions_.add(host.unsafeGetStorageImpl(), storages_.size());
  storages_.push_back({device, host});
}

}  // namespace manyrank::pytorch
