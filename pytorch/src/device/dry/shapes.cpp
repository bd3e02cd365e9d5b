// Most Meta kernels are written in Python, and take a hundred times as long as planning an op. A
// model's layers and steps repeat, so the answers are kept.

#include "device/dry/shapes.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "device/gpu_draws.h"
#include "device/tensor_twins.h"

namespace manyrank::pytorch::dry {
namespace {

using torch::jit::Stack;

// An op that has no Meta kernel is run on zeros, if its arguments have at most this many bytes.
constexpr std::size_t kMostBytesOfZeros = std::size_t{256} << 20U;
constexpr std::size_t kMostKeptShapes = 20'000;

// All of these are Meta tensors.
struct Shapes {
  std::vector<at::Tensor> arguments;  // as the op has left them
  Stack results;
};

std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

// All that the shapes can depend on.
class Signature {
 public:
  explicit Signature(const TensorOp& op) : op_(op) {
    add_bytes(sim::address_of(&op.handle.schema()), c10::get_default_dtype_as_scalartype());
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isInt()) return add_bytes('i', value.toInt());
    if (value.isDouble()) return add_bytes('d', value.toDouble());
    if (value.isBool()) return add_bytes(value.toBool() ? 'y' : 'n');
    if (value.isNone() || value.isGenerator()) return add_bytes('-');
    if (!value.isList()) return void(text += c10::str('<', value, '>'));
    add_bytes('[');
    for (const c10::IValue& item : value.toListRef()) add(item);
    add_bytes(']');
  }

  std::string text;

 private:
  void add_bytes(const auto&... values) {
    (text.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }

  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return add_bytes('u');
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    add_bytes(is_number ? 'w' : op_.aliases.is_alias(tensor) ? 't' : 'c');
    add_bytes(tensor.scalar_type());
    add_bytes(tensor.dim());
    for (const std::int64_t size : tensor.sizes()) add_bytes(size);
    for (const std::int64_t stride : tensor.strides()) add_bytes(stride);
  }

  const TensorOp& op_;
};

// A number on the CPU stays there, as it does for a GPU's kernel.
Stack twins_of(const TensorOp& op, Stack arguments, TensorTwins twins) {
  for (c10::IValue& value : arguments) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      const bool stays = !tensor.defined() || (tensor.dim() == 0 && !op.aliases.is_alias(tensor));
      return stays ? tensor : twins.of(tensor);
    });
  }
  return arguments;
}

Shapes ask_meta_kernel(const TensorOp& op, const Stack& arguments) {
  Stack stack = twins_of(op, arguments, meta_twins());
  for (c10::IValue& value : stack) {
    if (value.isDevice()) value = c10::Device(c10::kMeta);
    if (value.isGenerator()) value = c10::IValue();
  }
  std::vector<at::Tensor> given = tensors_in(stack);
  op.traits->dry_kind == OpKind::composed
      ? run_host_kernel(op, stack)
      : op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  return {std::move(given), std::move(stack)};
}

Shapes run_on_zeros(const TensorOp& op, const Stack& arguments) {
  Stack stack = twins_of(op, arguments, zero_twins());
  Shapes shapes{tensors_in(stack)};
  run_host_kernel(op, stack);
  TensorTwins meta = meta_twins();
  const auto without_bytes = [&](const at::Tensor& t) { return t.defined() ? meta.of(t) : t; };
  std::ranges::transform(shapes.arguments, shapes.arguments.begin(), without_bytes);
  for (c10::IValue& result : stack) map_tensors(result, without_bytes);
  shapes.results = std::move(stack);
  return shapes;
}

// A Meta kernel may refuse what it only cannot do. If the op is small enough, the CPU's decides.
Shapes find_shapes(const TensorOp& op, const Stack& arguments) {
  const bool can_run = can_run_on_zeros(tensors_in(arguments));
  const bool has_kernel =
      op.traits->dry_kind == OpKind::composed ||
      op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta) ||
      op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
      op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
  if (has_kernel) {
    try {
      return ask_meta_kernel(op, arguments);
    } catch (const std::exception&) {
      if (!can_run) throw;
    }
  } else if (const Stack meta = twins_of(op, arguments, meta_twins());
             std::optional<Stack> results = results_in_place(op.handle.schema(), meta)) {
    return {tensors_in(meta), std::move(*results)};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(can_run, "A dry run cannot tell the shapes of the results of ",
                              op.handle.operator_name(),
                              ", which has no Meta kernel. torch.library.register_fake adds one.");
  return run_on_zeros(op, arguments);
}

std::shared_ptr<const Shapes> shapes_of(const TensorOp& op, const Stack& arguments) {
  static std::mutex mutex;
  using Kept = std::unordered_map<std::string, std::shared_ptr<const Shapes>>;
  static auto* const kept = new Kept;
  Signature signature(op);
  for (const c10::IValue& value : arguments) signature.add(value);
  std::unique_lock lock(mutex);
  if (const auto known = kept->find(signature.text); known != kept->end()) return known->second;
  // They are freed without the lock, since a tensor that Python has seen needs the GIL for that.
  const auto dropped = kept->size() >= kMostKeptShapes ? std::exchange(*kept, {}) : Kept();
  lock.unlock();
  auto shapes = std::make_shared<const Shapes>(find_shapes(op, arguments));
  lock.lock();
  kept->emplace(std::move(signature.text), shapes);
  lock.unlock();
  return shapes;
}

// Gives an out= argument the shape that the kernel has given to its twin.
void resize_host_like(const at::Tensor& tensor, const at::Tensor& twin, AllocateBytes allocate) {
  if (tensor.sizes() == twin.sizes() && tensor.strides() == twin.strides()) return;
  const std::size_t needed = at::detail::computeStorageNbytes(
      twin.sizes(), twin.strides(), twin.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    tensor.storage().set_data_ptr_noswap(allocate(needed));
    tensor.storage().set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides());
}

// A decomposition may end in a view, whereas a kernel's result fills a storage of its own.
at::Tensor new_host_like(const at::Tensor& twin, AllocateBytes allocate) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), twin.nbytes(), allocate(twin.nbytes()),
                   c10::GetCPUAllocator(), /*resizable=*/true),
      c10::DispatchKeySet(c10::DispatchKey::CPU), twin.dtype());
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  twin.is_non_overlapping_and_dense() ? impl->set_sizes_and_strides(twin.sizes(), twin.strides())
                                      : impl->set_sizes_contiguous(twin.sizes());
  return tensor;
}

void pass_over_draw(const TensorOp& op, const Stack& arguments, const c10::IValue& result) {
  if (!result.isTensor() || result.toTensor().numel() == 0) return;
  const bool is_given = op.generator_argument && arguments[*op.generator_argument].isGenerator();
  reserve_rounds(is_given ? arguments[*op.generator_argument].toGenerator()
                          : default_generator(static_cast<c10::DeviceIndex>(op.stream.device)),
                 result.toTensor().numel(), result.toTensor().scalar_type() == at::kDouble ? 2 : 4);
}

}  // namespace

bool can_run_on_zeros(const std::vector<at::Tensor>& arguments) {
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : arguments) bytes += tensor.nbytes();
  return bytes <= kMostBytesOfZeros;
}

void make_results(const TensorOp& op, Stack& stack, AllocateBytes allocate) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
  const at::DisableRecordFunctionGuard unobserved;
  const std::shared_ptr<const Shapes> shapes = shapes_of(op, arguments);

  const std::vector<at::Tensor> given = tensors_in(arguments);
  if (schema.is_mutable()) {
    for (std::size_t index = 0; index < given.size(); ++index) {
      resize_host_like(given[index], shapes->arguments[index], allocate);
    }
  }
  for (std::size_t index = 0; index < shapes->results.size(); ++index) {
    const c10::AliasInfo* const alias = schema.returns()[index].alias_info();
    const auto source = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& one) {
      return alias != nullptr && alias->isWrite() && one.alias_info() != nullptr &&
             *one.alias_info() == *alias;
    });
    if (source != schema.arguments().end()) {
      stack.push_back(arguments[source - schema.arguments().begin()]);
      continue;
    }
    map_tensors(stack.emplace_back(shapes->results[index]), [&](const at::Tensor& twin) {
      return twin.defined() ? new_host_like(twin, allocate) : twin;
    });
  }
  if (op.handle.hasTag(at::Tag::nondeterministic_seeded) && !shapes->results.empty()) {
    pass_over_draw(op, arguments, shapes->results.front());
  }
}

}  // namespace manyrank::pytorch::dry
