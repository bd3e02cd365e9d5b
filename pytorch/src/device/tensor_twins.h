#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <functional>
#include <unordered_map>

#include "device/tensor_bytes.h"

namespace manyrank::pytorch {

// Makes tensors like the given ones over other storages. Two twins are one tensor, or share a
// storage, if their originals do.
class TensorTwins {
 public:
  using MakeStorage = std::function<c10::Storage(const c10::Storage&)>;

  TensorTwins(c10::DispatchKey backend, MakeStorage make_storage)
      : backend_(backend), make_storage_(std::move(make_storage)) {}

  at::Tensor of(const at::Tensor& tensor) {
    if (const auto known = tensors_.find(tensor.unsafeGetTensorImpl()); known != tensors_.end()) {
      return known->second.twin;
    }
    const c10::Storage& storage = tensor.storage();
    auto found = storages_.find(storage.unsafeGetStorageImpl());
    if (found == storages_.end()) {
      found = storages_.insert({storage.unsafeGetStorageImpl(), {storage, make_storage_(storage)}})
                  .first;
    }
    at::Tensor twin = tensor_over(found->second.twin, backend_, tensor);
    tensors_.insert({tensor.unsafeGetTensorImpl(), {tensor, twin}});
    return twin;
  }

  // For a tensor that has a twin already.
  void add(const at::Tensor& tensor, const at::Tensor& twin) {
    storages_.insert({tensor.storage().unsafeGetStorageImpl(), {tensor.storage(), twin.storage()}});
    tensors_.insert({tensor.unsafeGetTensorImpl(), {tensor, twin}});
  }

  // Twins for the way back. They give the originals for these twins and their storages.
  [[nodiscard]] TensorTwins inverse(c10::DispatchKey backend, MakeStorage make_storage) const {
    TensorTwins back(backend, std::move(make_storage));
    for (const auto& [impl, pair] : tensors_) {
      back.tensors_.insert({pair.twin.unsafeGetTensorImpl(), {pair.twin, pair.original}});
    }
    for (const auto& [impl, pair] : storages_) {
      back.storages_.insert({pair.twin.unsafeGetStorageImpl(), {pair.twin, pair.original}});
    }
    return back;
  }

 private:
  template <typename T>
  struct Pair {
    T original;
    T twin;
  };

  c10::DispatchKey backend_;
  MakeStorage make_storage_;
  std::unordered_map<const c10::TensorImpl*, Pair<at::Tensor>> tensors_;
  std::unordered_map<const c10::StorageImpl*, Pair<c10::Storage>> storages_;
};

// On the CPU. The system gives calloc's pages only once they are written.
inline TensorTwins zero_twins() {
  return {c10::DispatchKey::CPU, [](const c10::Storage& storage) {
            void* const bytes = std::calloc(std::max<std::size_t>(storage.nbytes(), 1), 1);
            if (bytes == nullptr) throw std::bad_alloc();
            return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                                c10::DataPtr(bytes, bytes, &std::free, c10::kCPU),
                                c10::GetCPUAllocator(), /*resizable=*/true);
          }};
}

inline TensorTwins meta_twins() {
  return {c10::DispatchKey::Meta, [](const c10::Storage& storage) {
            return c10::Storage(c10::Storage::use_byte_size_t(), storage.sym_nbytes(),
                                c10::GetAllocator(c10::kMeta), /*resizable=*/true);
          }};
}

// Their twins name the same bytes, as a captured kernel's pointers do, but keep nothing alive.
inline TensorTwins unowned_twins() {
  return {c10::DispatchKey::CUDA, [](const c10::Storage& storage) {
            return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                                c10::DataPtr(storage.mutable_data(), storage.device()));
          }};
}

}  // namespace manyrank::pytorch
