#include "distributed/calls.h"

#include <ATen/ops/_assert_async.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "device/footprint.h"

namespace manyrank::pytorch {
namespace {

using fakecomm::DataType;

// Types that NCCL moves as bytes, and so cannot reduce.
bool is_opaque(at::ScalarType type) {
  return type == at::kFloat8_e4m3fnuz || type == at::kFloat8_e5m2fnuz ||
         type == at::kFloat8_e8m0fnu || type == at::kFloat4_e2m1fn_x2;
}

std::optional<DataType> nccl_type_of(at::ScalarType given) {
  switch (const at::ScalarType type = c10::toRealValueType(given)) {
    case at::kChar:
      return DataType::int8;
    case at::kBool:
    case at::kByte:
      return DataType::uint8;
    case at::kInt:
      return DataType::int32;
    case at::kLong:
      return DataType::int64;
    case at::kHalf:
      return DataType::float16;
    case at::kFloat:
      return DataType::float32;
    case at::kDouble:
      return DataType::float64;
    case at::kBFloat16:
      return DataType::bfloat16;
    case at::kFloat8_e4m3fn:
      return DataType::float8_e4m3;
    case at::kFloat8_e5m2:
      return DataType::float8_e5m2;
    default:
      return is_opaque(type) ? std::optional(DataType::uint8) : std::nullopt;
  }
}

DataType data_type_of(const at::Tensor& tensor) {
  if (const std::optional<DataType> type = nccl_type_of(tensor.scalar_type())) return *type;
  C10_THROW_ERROR(TypeError,
                  c10::str("Input tensor data type is not supported for NCCL process group: ",
                           tensor.scalar_type()));
}

fakecomm::ReduceOp reduce_op_of(const c10d::ReduceOp& reduce, at::ScalarType type) {
  switch (reduce.op_) {
    case c10d::ReduceOp::SUM:  // a sum of bytes could wrap round to false
      return type == at::kBool ? fakecomm::ReduceOp::max : fakecomm::ReduceOp::sum;
    case c10d::ReduceOp::PRODUCT:
      return fakecomm::ReduceOp::prod;
    case c10d::ReduceOp::MAX:
      return fakecomm::ReduceOp::max;
    case c10d::ReduceOp::MIN:
      return fakecomm::ReduceOp::min;
    case c10d::ReduceOp::AVG:
      TORCH_CHECK_TYPE(type != at::kBool, "Cannot use ReduceOp.AVG with boolean inputs");
      return fakecomm::ReduceOp::avg;
    case c10d::ReduceOp::PREMUL_SUM:
      TORCH_CHECK_TYPE(!isIntegralType(type, true) && !isFloat8Type(type),
                       "PreMulSum Data type must be half, float, bfloat16 or double");
      return fakecomm::ReduceOp::premul_sum;
    case c10d::ReduceOp::BAND:
      C10_THROW_ERROR(ValueError, "Cannot use ReduceOp.BAND with NCCL");
    case c10d::ReduceOp::BOR:
      C10_THROW_ERROR(ValueError, "Cannot use ReduceOp.BOR with NCCL");
    case c10d::ReduceOp::BXOR:
      C10_THROW_ERROR(ValueError, "Cannot use ReduceOp.BXOR with NCCL");
    default:
      C10_THROW_ERROR(ValueError, "Unhandled ReduceOp");
  }
}

const c10d::NCCLPreMulSumSupplement& premul_factor(const c10d::ReduceOp& reduce) {
  TORCH_CHECK_VALUE(reduce.supplement_, "PREMUL_SUM needs a factor");
  return *static_cast<const c10d::NCCLPreMulSumSupplement*>(reduce.supplement_.get());
}

}  // namespace

const at::Tensor& only_tensor(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got ",
              tensors.empty() ? "none" : "multiple");
  return tensors.front();
}

void require_cuda_and_dense(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cuda() && tensor.layout() == at::kStrided,
                    "Tensors must be CUDA and dense");
}

void require_contiguous(const at::Tensor& tensor) {
  require_cuda_and_dense(tensor);
  TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()),
                    "Tensors must be contiguous");
}

void require_same_type(const at::Tensor& output, const at::Tensor& input) {
  TORCH_CHECK_TYPE(output.dtype() == input.dtype(),
                   "output tensor must have the same type as input tensor");
  TORCH_CHECK_VALUE(output.device() == input.device(),
                    "Expected all tensors to be on the same device, but found ", output.device(),
                    " and ", input.device());
}

void require_fit_for_nccl2(const MethodCall& call) {
  const bool gathers =
      call.method == Method::all_gather || call.method == Method::all_gather_uneven;
  const bool has_list = gathers || call.method == Method::reduce_scatter ||
                        call.method == Method::reduce_scatter_uneven;
  // Outputs that share memory are the one case in which it makes copies.
  const bool copies_outputs = gathers && call.outputs.size() > 1 &&
                              call.outputs[0].const_data_ptr() == call.outputs[1].const_data_ptr();
  for (const Tensors* side : {&call.inputs, &call.outputs}) {
    if (side == &call.outputs && copies_outputs) break;
    for (const at::Tensor& tensor : *side) {
      require_contiguous(tensor);
      TORCH_CHECK(nccl_type_of(tensor.scalar_type()), "Unsupported tensor data type for NCCL");
      TORCH_CHECK_TYPE(!has_list || tensor.dtype() == call.inputs.front().dtype(),
                       "Tensors must have identical type");
    }
  }
}

void assert_no_nan(const MethodCall& call, int rank) {
  switch (call.method) {
    case Method::recv:
    case Method::all_reduce_coalesced:
    case Method::all_gather_coalesced:
    case Method::reduce_scatter_coalesced:
      return;
    default:
      if (call.method == Method::broadcast && call.peer != rank) return;
  }
  for (const at::Tensor& input : call.inputs) {
    if (isIntegralType(input.scalar_type(), true) || is_opaque(input.scalar_type())) continue;
    at::_assert_async(input.isnan().any().logical_not(),
                      "CUDA error: device-side assert triggered: TORCH_NCCL_NAN_CHECK has found a "
                      "NaN in the input of an NCCL call");
  }
}

fakecomm::Buffer buffer_of(const at::Tensor& tensor) {
  fakecomm::Buffer buffer;
  buffer.address = extent_of(tensor, false).begin;
  buffer.count = tensor.numel() * (tensor.is_complex() ? 2 : 1);
  return buffer;
}

std::vector<fakecomm::Buffer> buffers_of(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<fakecomm::Buffer> buffers;
  for (const at::Tensor& tensor : tensors) buffers.push_back(buffer_of(tensor));
  return buffers;
}

std::vector<fakecomm::Buffer> split_buffer(const at::Tensor& tensor,
                                           const std::vector<std::int64_t>& sizes, int ranks) {
  c10d::checkSplitSizes(sizes, tensor, ranks);
  const fakecomm::Buffer whole = buffer_of(tensor);
  const std::uint64_t row = whole.count / std::max<std::int64_t>(tensor.size(0), 1);
  std::vector<fakecomm::Buffer> blocks(ranks);
  sim::Address next = whole.address;
  for (int rank = 0; rank < ranks; ++rank) {
    TORCH_CHECK(sizes.empty() || sizes[rank] >= 0, "Split sizes must be non-negative");
    blocks[rank].address = next;
    blocks[rank].count = sizes.empty() ? whole.count / ranks : sizes[rank] * row;
    next = next + blocks[rank].count * size_of(data_type_of(tensor));
  }
  return blocks;
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  return footprint_of(a, true).conflicts_with(footprint_of(b, true));
}

fakecomm::Call call_for(fakecomm::Op op, const at::Tensor& block, std::int64_t peer) {
  return {.op = op,
          .type = data_type_of(block),
          .count = buffer_of(block).count,
          .peer = static_cast<int>(peer)};
}

fakecomm::Call reduction_for(fakecomm::Op op, const at::Tensor& block, const c10d::ReduceOp& reduce,
                             std::int64_t root) {
  TORCH_CHECK(!is_opaque(block.scalar_type()), "Unsupported Float8 type for NCCL reduction");
  TORCH_CHECK(!block.is_complex() || c10d::isComplexViewAsRealAllowed(reduce), name_of(op),
              " does not support this ReduceOp on complex tensors");
  fakecomm::Call call = call_for(op, block, root);
  call.reduce_op = reduce_op_of(reduce, block.scalar_type());
  if (call.reduce_op != fakecomm::ReduceOp::premul_sum) return call;

  const at::Tensor factor = factor_tensor(reduce);
  if (factor.defined()) {
    require_cuda_and_dense(factor);
    TORCH_CHECK_TYPE(data_type_of(factor) == call.type,
                     "PREMUL_SUM's factor must have the type of the tensor, not ", factor.dtype());
    call.scale_at = buffer_of(factor).address;
  } else {
    call.scale = kernels::to_element(call.type, premul_factor(reduce).double_factor);
  }
  return call;
}

at::Tensor factor_tensor(const c10d::ReduceOp& reduce) {
  if (reduce.op_ != c10d::ReduceOp::PREMUL_SUM) return {};
  return premul_factor(reduce).tensor_factor;
}

}  // namespace manyrank::pytorch
