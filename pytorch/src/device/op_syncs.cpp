#include "device/op_syncs.h"

#include <algorithm>
#include <cmath>

#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

std::vector<at::Tensor> indices_of(const OpArguments& given) {
  std::vector<at::Tensor> indices;
  for (const c10::IValue& index : given.all()[1].toListRef()) {
    if (index.isTensor() && index.toTensor().defined()) indices.push_back(index.toTensor());
  }
  return indices;
}

// A mask on the device is counted by nonzero(), and integers on the CPU take a blocking copy. A
// mask on the CPU is counted there, and its positions go through pinned memory.
bool index_waits(const at::Tensor& index) {
  return index.numel() != 0 && is_mask(index) == index.is_cuda();
}

bool indexing_waits(const OpArguments& given) {
  return std::ranges::any_of(indices_of(given), &index_waits);
}

// x[mask] = number is a masked_fill_. With any other index, the number takes a blocking copy.
bool assignment_waits(const OpArguments& given) {
  const at::Tensor values = given.tensor("values");
  if (!values.is_cpu() || values.numel() != 1) return indexing_waits(given);
  const std::vector<at::Tensor> indices = indices_of(given);
  return given["accumulate"].toBool() || indices.size() != 1 || !indices.front().is_cuda() ||
         !is_mask(indices.front());
}

bool copy_waits(const OpArguments& given) {
  const std::span<const c10::IValue> values = given.all();  // self, src, non_blocking
  return !values[2].toBool() && given.first().numel() != 0 &&
         (given.first().is_cpu() || values[1].toTensor().is_cpu());
}

bool has_value_on_device(const OpArguments& given) {
  const c10::IValue& value = given.all().back();
  return value.isTensor() && value.toTensor().is_cuda();
}

// From this many candidates on, isin sorts, and first makes both sides unique.
bool isin_waits(const OpArguments& given) {
  const at::Tensor elements = given.tensor("elements");
  const at::Tensor candidates = given.tensor("test_elements");
  return elements.defined() && candidates.defined() && elements.numel() != 0 &&
         !given["assume_unique"].toBool() &&
         candidates.numel() >=
             static_cast<std::int64_t>(10 * std::pow(static_cast<double>(elements.numel()), 0.145));
}

OpTable<SyncTest> make_sync_tests() {
  OpTable<SyncTest> tests;
  const auto add = [&](const char* names, SyncTest test) { tests.add(test, names); };
  const SyncTest always = [](const OpArguments& /*given*/) { return true; };
  // The CPU needs a value, or the size of the result.
  add("_local_scalar_dense equal nonzero masked_select bincount _unique _unique2 unique_dim "
      "unique_consecutive unique_dim_consecutive",
      always);
  // They read a solver's status or a norm, or copy lengths to the device.
  add("_linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_matrix_exp _ctc_loss "
      "_ctc_loss_backward",
      always);
  add("copy_", &copy_waits);
  add("index", &indexing_waits);
  add("_index_put_impl_", &assignment_waits);
  add("masked_fill_ index_fill_", &has_value_on_device);
  add("fill_", [](const OpArguments& given) {
    return has_value_on_device(given) &&
           given.all().back().toTensor().device() != given.first().device();
  });
  add("repeat_interleave", [](const OpArguments& given) {
    return given["output_size"].isNone() && given.first().numel() != 0;
  });
  add("histc", [](const OpArguments& given) {
    return given["min"].toScalar().toDouble() == given["max"].toScalar().toDouble() &&
           given.first().numel() != 0;
  });
  add("searchsorted", [](const OpArguments& given) { return given.tensor("sorter").defined(); });
  add("isin", &isin_waits);
  // With CUDA 13.0 only bfloat16 has a grouped kernel. Other types are a loop on the CPU.
  add("_grouped_mm", [](const OpArguments& given) {
    return given.first().scalar_type() != at::kBFloat16 && given.tensor("offs").defined();
  });
  return tests;
}

}  // namespace

const OpTable<SyncTest>& sync_tests() {
  static const auto* const tests = new auto(make_sync_tests());
  return *tests;
}

void report_sync() {
  constexpr const char* kText = "called a synchronizing CUDA operation";
  const SyncDebugMode mode = rank_globals().sync_debug_mode;
  TORCH_CHECK(mode != SyncDebugMode::error, kText);
  if (mode == SyncDebugMode::warn) {
    TORCH_WARN(kText);
  }
}

}  // namespace manyrank::pytorch
