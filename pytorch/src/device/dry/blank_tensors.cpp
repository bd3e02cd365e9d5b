#include "device/dry/blank_tensors.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>

#include "device/allocator.h"
#include "device/kernels.h"
#include "manyrank/sim/os.h"

namespace manyrank::pytorch::dry {
namespace {

constexpr std::int64_t kLeastBlankElements = std::int64_t{1} << 19U;

class BlankStorages {
 public:
  static BlankStorages& get() {
    static auto* const instance = new BlankStorages;
    return *instance;
  }

  void add(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    if (storages_.size() >= tidy_at_) {
      std::erase_if(storages_, [](const auto& entry) { return entry.second.expired(); });
      tidy_at_ = 2 * storages_.size() + 1;
    }
    storages_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }

  void remove(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    storages_.erase(storage.unsafeGetStorageImpl());
  }

  bool contains(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    return storages_.contains(storage.unsafeGetStorageImpl());
  }

 private:
  std::mutex mutex_;
  // The weak pointer keeps the address from being used again.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::size_t tidy_at_ = 0;
};

bool is_large_on_cpu(const at::Tensor& tensor) {
  return tensor.numel() >= kLeastBlankElements && tensor.is_cpu() && tensor.has_storage();
}

bool is_blank(const at::Tensor& tensor) {
  return is_large_on_cpu(tensor) && BlankStorages::get().contains(tensor.storage());
}

void make_zeros(const at::Tensor& tensor) {
  sim::os::zero_without_touching(
      {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()});
}

at::Tensor make_blank(const at::Tensor& tensor) {
  make_zeros(tensor);
  BlankStorages::get().add(tensor.storage());
  return tensor;
}

// Each takes an op's arguments, and returns its result, or an undefined tensor if it must run.
using Shortcut = at::Tensor (*)(const c10::IValue* arguments);

at::Tensor note_values(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  if (is_large_on_cpu(self)) BlankStorages::get().remove(self.storage());
  return {};
}

at::Tensor skip_draw(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  return can_be_blank(self) ? make_blank(self) : at::Tensor();
}

at::Tensor skip_zeroing(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  if (!can_be_blank(self)) return {};
  note_values(arguments);
  make_zeros(self);
  return self;
}

at::Tensor skip_copy(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& source = arguments[1].toTensor();
  const bool is_skipped = can_be_blank(self) && self.is_same_size(source) && is_blank(source);
  return is_skipped ? make_blank(self) : note_values(arguments);
}

at::Tensor skip_change(const c10::IValue* arguments) {
  return is_blank(arguments[0].toTensor()) ? arguments[0].toTensor() : at::Tensor();
}

at::Tensor skip_scaling(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& factor = arguments[1].toTensor();
  if (!is_blank(self) || factor.dim() != 0 || factor.is_complex()) return {};
  return make_blank(at::empty_like(self));
}

class KernelWithShortcut final : public c10::OperatorKernel {
 public:
  KernelWithShortcut(c10::SafeKernelFunction usual, Shortcut shortcut)
      : usual_(std::move(usual)), shortcut_(shortcut) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const std::size_t count = op.schema().arguments().size();
    const c10::IValue* const arguments = stack->data() + (stack->size() - count);
    at::Tensor result = is_in_device_kernel() ? at::Tensor() : shortcut_(arguments);
    if (!result.defined()) return usual_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(result));
  }

 private:
  c10::SafeKernelFunction usual_;
  Shortcut shortcut_;
};

void add_shortcut(const char* name, const char* overload, Shortcut shortcut) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  register_kernel(op.operator_name(), c10::DispatchKey::CPU,
                  c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<KernelWithShortcut>(
                      op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU), shortcut)));
}

}  // namespace

// A file's pages or shared ones would not become zeros, and neither would an array's of NumPy.
bool can_be_blank(const at::Tensor& tensor) {
  if (!is_large_on_cpu(tensor) || !fills_storage(tensor)) return false;
  const c10::Storage& storage = tensor.storage();
  return storage.allocator() == pinned_allocator() ||
         (storage.allocator() == c10::GetCPUAllocator() && storage.resizable());
}

void leave_cpu_tensors_blank() {
  for (const char* name : {"aten::uniform_", "aten::normal_"}) add_shortcut(name, "", &skip_draw);
  add_shortcut("aten::zero_", "", &skip_zeroing);
  add_shortcut("aten::fill_", "Scalar", &note_values);
  add_shortcut("aten::copy_", "", &skip_copy);
  for (const char* name : {"aten::erfinv_", "aten::clamp_"}) add_shortcut(name, "", &skip_change);
  for (const char* name : {"aten::mul_", "aten::div_", "aten::add_"}) {
    add_shortcut(name, "Tensor", &skip_change);
  }
  for (const char* name : {"aten::mul", "aten::div"}) add_shortcut(name, "Tensor", &skip_scaling);
}

void fill_on_cpu(const at::Tensor& tensor, const Contents& contents) {
  if (!is_large_on_cpu(tensor) || (contents.is_real() && tensor.nbytes() <= kMostSmallBytes)) {
    tensor.fill_(contents.value);
  } else if (can_be_blank(tensor)) {
    make_blank(tensor);
  }
}

}  // namespace manyrank::pytorch::dry
