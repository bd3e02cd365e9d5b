#pragma once

#include <ATen/core/TensorBase.h>

#include "manyrank/sim/stream.h"

namespace manyrank::pytorch {

// From the tensor's first byte to its last, gaps between strides included. Throws if that leaves
// the storage, as it does once FSDP has freed a parameter.
inline sim::Access extent_of(const at::TensorBase& tensor, bool writes) {
  if (tensor.numel() == 0) return {};
  std::int64_t last = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const std::size_t begin = tensor.storage_offset() * tensor.itemsize();
  const std::size_t size = (last + 1) * tensor.itemsize();
  TORCH_CHECK(begin + size <= tensor.storage().nbytes(),
              "CUDA error: an illegal memory access was encountered: a tensor needs ", begin + size,
              " bytes, but its storage has ", tensor.storage().nbytes(), ". Was it freed?");
  return {sim::address_of(tensor.storage().data()) + begin, size, writes};
}

// A tensor of the given backend with the shape and type of `like`, over `storage`.
inline at::TensorBase tensor_over(c10::Storage storage, c10::DispatchKey backend,
                                  const at::TensorBase& like) {
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) impl->_set_conj(true);
  if (like.is_neg()) impl->_set_neg(true);
  return tensor;
}

}  // namespace manyrank::pytorch
