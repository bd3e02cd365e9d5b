#include "parity/noise.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <set>
#include <sstream>

#include "manyrank/parity/perturb.h"
#include "parity/host_copy.h"

namespace manyrank::parity {
namespace {

// Ops that add many terms, so that splitting them changes the order.
constexpr const char* kSums =
    "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm mv addmv addmv_ dot convolution "
    "convolution_backward sum mean norm linalg_vector_norm var std var_mean logsumexp _softmax "
    "_softmax_backward_data _log_softmax _log_softmax_backward_data native_layer_norm "
    "native_layer_norm_backward native_batch_norm native_batch_norm_backward native_group_norm "
    "native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward embedding_dense_backward "
    "nll_loss_forward mse_loss _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward _grouped_mm _scaled_mm _scaled_mm_v2 "
    "_scaled_grouped_mm _scaled_grouped_mm_v2";

// Callbacks carry no state of their own, and autograd may run them on its threads.
std::atomic<int> latest_rerun = 0;
thread_local int own_rerun = 0;
// From the start of a backward pass to the next forward product.
thread_local bool handles_gradients = false;
// An op that returns the result of another is not perturbed again.
thread_local const void* last_perturbed = nullptr;

struct Chosen final : at::ObserverContext {
  std::int64_t terms = 1;
};

const std::set<std::string, std::less<>>& summing_ops() {
  static const auto sums = [] {
    std::set<std::string, std::less<>> names;
    std::istringstream words(kSums);
    for (std::string word; words >> word;) names.insert("aten::" + word);
    return names;
  }();
  return sums;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.layout() == at::kStrided &&
         !tensor.is_meta() && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks);
}

// Gradients that are cast down are about to be reduced in the narrow type.
bool narrows(const at::RecordFunction& op) {
  if (std::string_view(op.name()) != "aten::copy_") return false;
  const at::Tensor to = op.inputs()[0].toTensor();
  const at::Tensor from = op.inputs()[1].toTensor();
  return is_plain(to) && is_plain(from) && to.itemsize() < from.itemsize();
}

std::unique_ptr<at::ObserverContext> choose(const at::RecordFunction& op) {
  const std::string_view name = op.name();
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  if (in_backward || name.ends_with("mm") || name.ends_with("mm_v2") ||
      name == "aten::convolution") {
    handles_gradients = in_backward;
  }
  // Products are the terms of backward's sums. Elsewhere they may be on their way to an index.
  const bool is_term = in_backward && (name == "aten::mul" || name == "aten::div");
  const bool sums = summing_ops().contains(name);
  if (!sums && !is_term && !(handles_gradients && narrows(op))) return nullptr;
  last_perturbed = nullptr;
  auto chosen = std::make_unique<Chosen>();
  for (const c10::IValue& input : op.inputs()) {
    if (!sums || !input.isTensor() || !is_plain(input.toTensor())) continue;
    for (const std::int64_t size : input.toTensor().sizes()) {
      chosen->terms = std::max(chosen->terms, size);
    }
  }
  return chosen;
}

void disturb(const at::RecordFunction& op, at::ObserverContext* chosen) {
  if (chosen == nullptr) return;
  const void* const inner = last_perturbed;
  std::uint64_t seed = std::hash<std::string_view>()(op.name());
  for (const c10::IValue& output : op.outputs()) {
    if (!output.isTensor()) continue;
    const at::Tensor& tensor = output.toTensor();
    if (!is_plain(tensor) || tensor.numel() == 0) continue;
    // The rows of a grouped product are padded.
    const bool is_grouped = std::string_view(op.name()).find("grouped_mm") != std::string::npos;
    if (!is_grouped && !tensor.is_non_overlapping_and_dense()) continue;
    if (tensor.const_data_ptr() == inner) return;
    const HostCopy copy(tensor);
    seed = seed * 31 + tensor.numel();
    perturb(copy.bytes(), copy.type(), static_cast<Chosen*>(chosen)->terms, seed,
            own_rerun != 0 ? own_rerun : latest_rerun.load());
    copy.write_back();
    if (last_perturbed == inner) last_perturbed = tensor.const_data_ptr();
  }
}

}  // namespace

std::vector<std::string> unknown_noisy_ops() {
  auto unknown = summing_ops();
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    unknown.erase(op.name);
  }
  return {unknown.begin(), unknown.end()};
}

TensorRecorder::Noise::Noise(int rerun)
    : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(&choose, &disturb)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {
  latest_rerun = own_rerun = rerun;
  handles_gradients = false;
}

TensorRecorder::Noise::~Noise() { at::removeCallback(callback_); }

}  // namespace manyrank::parity
