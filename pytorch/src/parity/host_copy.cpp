#include "parity/host_copy.h"

#include <ATen/ops/from_blob.h>

#include <memory>

#include "device/cuda_graph.h"
#include "device/runtime.h"

namespace manyrank::parity {
namespace {

using kernels::DataType;

std::pair<at::ScalarType, DataType> stored_as(at::ScalarType type) {
  TORCH_CHECK_TYPE(!isComplexType(type), "Pass a complex tensor to parity through view_as_real");
  if (type == at::kDouble) return {type, DataType::float64};
  if (type == at::kHalf) return {type, DataType::float16};
  if (type == at::kBFloat16) return {type, DataType::bfloat16};
  if (isFloatingType(type)) return {at::kFloat, DataType::float32};
  return {at::kLong, DataType::int64};
}

// A virtual device copies at once, and a sync would order work that the program has left unordered.
bool may_skip_sync() {
  return pytorch::job_context_if_joined() != nullptr && !pytorch::is_on_card();
}

// Not from torch's allocator. glibc hardly reuses the aligned blocks that it frees, and so one copy
// after another would grow the heap by several times the model's size.
at::Tensor empty_on_host(const at::Tensor& like, at::ScalarType type) {
  const std::shared_ptr<void> memory(::operator new(like.numel() * c10::elementSize(type)),
                                     [](void* start) { ::operator delete(start); });
  return at::from_blob(
      memory.get(), like.sizes(), [memory](void* /*start*/) {},
      at::TensorOptions(type).device(at::kCPU));
}

}  // namespace

HostCopy::HostCopy(const at::Tensor& tensor)
    : plain_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
             c10::python_ks),
      tensor_(tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !pytorch::CudaGraph::may_capture() || !tensor.is_cuda() ||
          pytorch::CudaGraph::capturing(pytorch::current_stream(tensor.get_device())) == nullptr,
      "manyrank's parity check cannot observe a CUDA graph. Turn graphs off for the check.");
  TORCH_CHECK_TYPE(!tensor.key_set().has_any(c10::python_ks) ||
                       (tensor.has_storage() && tensor.storage().data() != nullptr),
                   "Parity cannot read a tensor subclass that has no memory of its own");
  const auto [scalar, type] = stored_as(tensor.scalar_type());
  type_ = type;
  host_ = empty_on_host(tensor, scalar);
  host_.copy_(tensor, may_skip_sync());
}

std::span<std::byte> HostCopy::bytes() const {
  return {static_cast<std::byte*>(host_.mutable_data_ptr()), host_.nbytes()};
}

void HostCopy::write_back() const { tensor_.copy_(host_, may_skip_sync()); }

}  // namespace manyrank::parity
