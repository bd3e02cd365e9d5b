#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include "device/allocator.h"
#include "device/cuda_graph.h"
#include "device/footprint.h"
#include "device/op.h"
#include "device/runtime.h"
#include "device/tensor_twins.h"

namespace manyrank::pytorch {
namespace {

// An op in a graph. Its device tensors own no memory.
struct RecordedOp {
  c10::OperatorHandle handle;
  const OpTraits* traits;
  sim::SiteId site;
  torch::jit::Stack arguments;
  std::vector<at::Tensor> destinations;
  std::function<at::Generator()> make_generator;
  caffe2::TypeMeta default_type = c10::get_default_dtype();

  void operator()() const {
    const caffe2::TypeMeta programs_type = c10::get_default_dtype();
    if (programs_type == default_type) return run();
    const auto restore = c10::make_scope_exit([&] { c10::set_default_dtype(programs_type); });
    c10::set_default_dtype(default_type);
    run();
  }

  void run() const {
    torch::jit::Stack stack = arguments;
    TensorOp op = plan_op(handle, stack, *traits);
    op.site = site;
    op.destinations = &destinations;
    if (!make_generator) return run_op(std::move(op), stack);
    // The default generator lends itself, since an op such as dropout takes no other.
    at::Generator lent = default_generator(-1);
    const auto give_back = c10::make_scope_exit(
        [&lent, state = lent.graphsafe_get_state()] { lent.graphsafe_set_state(state); });
    lent.graphsafe_set_state(make_generator());
    if (op.generator_argument) op.arguments[*op.generator_argument] = lent;
    run_op(std::move(op), stack);
  }
};

at::Generator generator_of(const TensorOp& op, const torch::jit::Stack& arguments) {
  if (op.generator_argument && !arguments[*op.generator_argument].isNone()) {
    return arguments[*op.generator_argument].toGenerator();
  }
  return default_generator(static_cast<c10::DeviceIndex>(op.stream.device));
}

// A number on the CPU is recorded by value. Other CPU tensors are copied at each replay.
at::Tensor recorded_cpu_tensor(const at::Tensor& tensor, const OpTraits& traits) {
  if (tensor.dim() == 0 && !traits.copies) {
    const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }
  TORCH_CHECK(tensor.numel() == 0 || is_pinned(tensor.const_data_ptr()),
              "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
              "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
              "pin_memory=True.");
  return tensor_over(tensor.storage(), c10::DispatchKey::CPU, tensor);
}

void capture_op(CudaGraph& graph, const TensorOp& op, const torch::jit::Stack& arguments,
                torch::jit::Stack& stack) {
  sim::Context& context = device_owner();
  const std::string& name = op.handle.schema().name();
  RecordedOp recorded{op.handle, op.traits, op.site, arguments};
  for (c10::IValue& value : recorded.arguments) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      return tensor.defined() && !tensor.is_cuda() ? recorded_cpu_tensor(tensor, *op.traits)
                                                   : tensor;
    });
  }
  if (op.syncs) context.refuse_if_capturing(op.stream, name + " makes the CPU wait for the GPU");
  if (op.peer_stream) context.wait(op.stream, context.record(*op.peer_stream));
  if (op.generator_argument || op.handle.hasTag(at::Tag::nondeterministic_seeded)) {
    recorded.make_generator = graph.draws().note_draw(generator_of(op, arguments));
  }
  CapturedResults captured = rehearse_op(op, arguments);

  TensorTwins unowned = unowned_twins();
  std::vector<sim::Access> accesses;
  const auto record = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    accesses.push_back(extent_of(tensor, false));
    return unowned.of(tensor);
  };
  for (c10::IValue& value : recorded.arguments) map_tensors(value, record);
  std::ranges::transform(captured.destinations, std::back_inserter(recorded.destinations), record);
  capture_work(op.stream, name, std::move(accesses), std::move(recorded));
  if (op.peer_stream) context.wait(*op.peer_stream, context.record(op.stream));
  std::ranges::move(captured.results, std::back_inserter(stack));
}

}  // namespace

void run_or_capture_op(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                       const OpTraits& traits) {
  if (!CudaGraph::may_capture()) return run_op(plan_op(handle, stack, traits), stack);
  const torch::jit::Stack arguments(stack.end() - std::ssize(handle.schema().arguments()),
                                    stack.end());
  TensorOp op = plan_op(handle, stack, traits);
  CudaGraph* const graph = CudaGraph::capturing(op.stream);
  if (graph == nullptr) return run_op(std::move(op), stack);
  capture_op(*graph, op, arguments, stack);
}

}  // namespace manyrank::pytorch
