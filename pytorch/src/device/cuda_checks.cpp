#include "device/cuda_checks.h"

#include <ATen/Context.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <bit>
#include <cctype>

namespace manyrank::pytorch {
namespace {

using Condition = bool (*)(const OpArguments&);

bool in_any_case(const OpArguments& /*given*/) { return true; }

// By the type of the first argument.
CudaCheck refuses(TypeSet types, Condition when = &in_any_case) {
  return [=](const OpArguments& given) {
    const at::ScalarType type = given.first().scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(!types.contains(type) || !when(given), "\"", given.op_name(),
                                "\" not implemented for '", type, "' on CUDA");
  };
}

// It raises or warns under torch.use_deterministic_algorithms.
CudaCheck is_nondeterministic(Condition when = &in_any_case) {
  return [=](const OpArguments& given) {
    if (at::globalContext().deterministicAlgorithms() && when(given)) {
      at::globalContext().alertNotDeterministic(given.op_name() + " on CUDA");
    }
  };
}

bool reduces_by(const OpArguments& given, std::initializer_list<std::string_view> names) {
  const c10::IValue reduce = given["reduce"];
  return reduce.isString() && std::ranges::count(names, reduce.toStringView()) != 0;
}

bool takes_maximum_of_bags(const OpArguments& given) { return given["mode"].toInt() == 2; }

void has_no_cuda_kernel(const OpArguments& given) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "Could not run '", given.op_name(),
                              "' with arguments from the 'CUDA' backend. PyTorch has only a CPU "
                              "kernel for it, so move the tensors to the CPU.");
}

// Elementwise ops take a CPU tensor of no dimensions as a number, and these do not.
void takes_no_cpu_scalars(const OpArguments& given) {
  const auto is_cpu_scalar = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() &&
           value.toTensor().dim() == 0;
  };
  for (const c10::IValue& value : given.all()) {
    TORCH_CHECK(value.isTensorList() ? std::ranges::none_of(value.toListRef(), is_cpu_scalar)
                                     : !is_cpu_scalar(value),
                "Expected all tensors to be on the same device, but found at least two devices, "
                "cuda and cpu! (in ",
                given.op_name(), ")");
  }
}

void has_parameters_of_one_type(const OpArguments& given) {
  for (const char* const name : {"weight", "bias"}) {
    const at::Tensor parameter = given.tensor(name);
    TORCH_CHECK(!parameter.defined() || parameter.scalar_type() == given.first().scalar_type(),
                "expected scalar type ", given.first().scalar_type(), " but found ",
                parameter.scalar_type(), " (the ", name, " in ", given.op_name(), ")");
  }
}

void transforms_powers_of_two_in_float16(const OpArguments& given) {
  if (c10::toRealValueType(given.first().scalar_type()) != at::kHalf) return;
  std::vector<std::int64_t> sizes = given["dim"].toIntVector();
  for (std::int64_t& size : sizes) size = given.first().size(size);
  if (const c10::IValue last = given["last_dim_size"]; last.isInt() && !sizes.empty()) {
    sizes.back() = last.toInt();
  }
  const auto is_power = [](std::uint64_t size) { return std::has_single_bit(size); };
  TORCH_CHECK(std::ranges::all_of(sizes, is_power),
              "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
              "precision, but got a signal size of ",
              c10::IntArrayRef(sizes));
}

void solves_by_gels(const OpArguments& given) {
  std::string driver = given["driver"].toOptional<std::string>().value_or("gels");
  for (char& letter : driver) letter = static_cast<char>(std::tolower(letter));
  TORCH_CHECK(driver == "gels",
              "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA");
}

void add_types(OpTable<CudaCheck>& checks) {
  checks.add(refuses(kIntegersAndBool),
             "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ dot vdot "
             "convolution _convolution avg_pool2d avg_pool3d max_pool2d_with_indices "
             "max_pool3d_with_indices upsample_bilinear2d upsample_bicubic2d "
             "_upsample_bilinear2d_aa _upsample_bicubic2d_aa native_dropout_backward");
  checks.add(refuses(kNarrowFloats), "histc igamma igamma_ igammac igammac_");
  checks.add(refuses({at::kComplexHalf, at::kComplexFloat, at::kComplexDouble}), "bernoulli_");
  checks.add(refuses({at::kComplexHalf}), "linalg_vector_norm");
  checks.add(refuses({at::kBFloat16}, &takes_maximum_of_bags), "_embedding_bag_backward");
  checks.add(
      refuses({at::kBool},
              [](const OpArguments& given) { return reduces_by(given, {"prod", "amin", "amax"}); }),
      "scatter_reduce scatter_reduce_");
}

// They add with atomic operations, in no fixed order.
void add_nondeterministic(OpTable<CudaCheck>& checks) {
  checks.add(is_nondeterministic(),
             "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward "
             "adaptive_avg_pool3d_backward adaptive_max_pool2d_backward avg_pool3d_backward "
             "fractional_max_pool2d_backward fractional_max_pool3d_backward "
             "grid_sampler_2d_backward grid_sampler_3d_backward reflection_pad1d_backward "
             "reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward "
             "replication_pad3d_backward upsample_linear1d_backward upsample_bicubic2d_backward "
             "upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward "
             "_upsample_bicubic2d_aa_backward index_reduce index_reduce_");
  const auto add = [&](const char* names, Condition when) {
    checks.add(is_nondeterministic(when), names);
  };
  add("_embedding_bag_backward", &takes_maximum_of_bags);
  add("histc", [](const OpArguments& given) { return given.first().is_floating_point(); });
  add("bincount", [](const OpArguments& given) { return given.tensor("weights").defined(); });
  add("put_", [](const OpArguments& given) { return given["accumulate"].toBool(); });
  add("scatter_reduce scatter_reduce_",
      [](const OpArguments& given) { return reduces_by(given, {"prod"}); });
  add("nll_loss2d_forward",
      [](const OpArguments& given) { return given["reduction"].toInt() != at::Reduction::None; });
}

OpTable<CudaCheck> make_cuda_checks() {
  OpTable<CudaCheck> checks;
  add_types(checks);
  add_nondeterministic(checks);
  checks.add(&has_no_cuda_kernel,
             "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts "
             "_histogramdd_from_bin_tensors _add_relu _add_relu_ _upsample_lanczos2d_aa?");
  checks.add(&takes_no_cpu_scalars,
             "index_select gather take put_ index_add index_add_ index_copy index_copy_ scatter "
             "scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ nll_loss_forward "
             "addmm addmm_ baddbmm baddbmm_ _scaled_mm _scaled_mm_v2");
  checks.add(&has_parameters_of_one_type, "native_layer_norm native_group_norm");
  checks.add(&transforms_powers_of_two_in_float16, "_fft_r2c _fft_c2r _fft_c2c");
  checks.add(&solves_by_gels, "linalg_lstsq");
  return checks;
}

}  // namespace

const OpTable<CudaCheck>& cuda_checks() {
  static const auto* const checks = new auto(make_cuda_checks());
  return *checks;
}

}  // namespace manyrank::pytorch
