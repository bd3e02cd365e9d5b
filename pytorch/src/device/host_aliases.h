#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <span>

#include "device/argument_use.h"
#include "device/positions.h"
#include "manyrank/sim/access.h"

namespace manyrank::pytorch {

// Replaces the tensors in a value, which may be a tensor, a list of them, or neither.
template <typename Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      list.push_back(item.isTensor() ? c10::IValue(convert(item.toTensor())) : item);
    }
    value = list;
  }
}

// Calls `use` with each defined tensor in such a value.
void for_each_tensor(const c10::IValue& value, const auto& use) {
  if (value.isTensor() && value.toTensor().defined()) use(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) use(item.toTensor());
  }
}

// Throws for a sparse, nested or quantized tensor.
void require_dense(const at::Tensor& tensor, const std::string& op);

// CPU tensors over the bytes of one op's device tensors, and the way back. Arguments that are one
// tensor, or share a storage, still do so on the CPU, or the kernel's overlap checks would go
// blind.
class HostAliases {
 public:
  struct Argument {
    at::Tensor device;
    at::Tensor host;
    bool is_mutable = false;  // by the schema, so the kernel may resize it
    Use use{};
    bool is_repeated = false;
  };
  using Accesses = c10::SmallVectorImpl<sim::Access>;

  // `site` is the op's, which its new storages get.
  explicit HostAliases(sim::SiteId site = {}) : site_(site) {}

  at::Tensor add_argument(const at::Tensor& tensor, bool is_mutable, Use use);
  [[nodiscard]] std::span<const Argument> arguments() const {
    return {arguments_.data(), arguments_.size()};
  }
  // Whether a CPU tensor is one of the aliases, and whether it shares the storage of one.
  [[nodiscard]] bool is_alias(const at::Tensor& host) const {
    return positions_.find(host.unsafeGetTensorImpl()).has_value();
  }
  [[nodiscard]] bool has_bytes_of(const at::Tensor& host) const {
    return positions_.find(host.storage().unsafeGetStorageImpl()).has_value();
  }

  // These two follow the kernel. They put new storages on `device`, and add to `written` the bytes
  // that no argument had before.
  void write_back(c10::DeviceIndex device, Accesses& written);
  at::Tensor device_result(const at::Tensor& host, c10::DeviceIndex device, Accesses& written);

 private:
  struct StoragePair {
    c10::Storage device;
    c10::Storage host;
  };

  c10::Storage host_storage(const c10::Storage& device);
  c10::Storage device_storage(const c10::Storage& host, c10::DeviceIndex device, Accesses& written);
  void add_storages(const c10::Storage& device, const c10::Storage& host);

  sim::SiteId site_;
  c10::SmallVector<Argument, 6> arguments_;
  c10::SmallVector<StoragePair, 6> storages_;
  Positions positions_;  // in those two lists, of both halves of each pair
};

}  // namespace manyrank::pytorch
