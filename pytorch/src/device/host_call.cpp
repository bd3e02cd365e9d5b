#include "device/host_call.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "device/allocator.h"
#include "device/footprint.h"
#include "device/generator.h"
#include "device/positions.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

// Replaces the tensors in a value, which may be a tensor, a list of them, or neither.
template <typename Convert>
void map_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      list.push_back(item.isTensor() ? c10::IValue(convert(item.toTensor())) : item);
    }
    value = list;
  }
}

// One call of one op, from device tensors to their CPU aliases and back.
class HostCall {
 public:
  HostCall(const c10::FunctionSchema& schema, const OpTraits& traits)
      : schema_(schema), traits_(traits), context_(device_context()), syncs_(traits.syncs) {}

  void enter(c10::IValue* arguments) {
    const Uses ruled = apply_use_rules(arguments);
    c10::IValue* generator = nullptr;
    for (std::size_t i = 0; i < schema_.arguments().size(); ++i) {
      const c10::Argument& argument = schema_.arguments()[i];
      c10::IValue& value = arguments[i];
      if (value.isDevice() && value.toDevice().is_cuda()) {
        see(value.toDevice().index());
        value = c10::Device(c10::kCPU);
      } else if (value.isGenerator() || (value.isNone() && argument.name() == "generator")) {
        generator = &value;
      } else {
        const bool writes = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
        const Use declared = writes ? Use::writes : Use::reads;
        const Use use = ruled.empty() ? declared : ruled[i].value_or(declared);
        const bool is_index = traits_.indexes && value.isList();
        map_tensors(value, [&](const at::Tensor& t) { return to_host(t, writes, use, is_index); });
      }
    }
    device_ = resolve_device(device_);
    if (has_cpu_operand_ && !traits_.mixes_devices) refuse_mix(c10::kCPU);
    if (traits_.copies && has_cpu_tensor_ && !arguments[2].toBool()) syncs_ = true;
    announce(arguments);
    if (generator != nullptr) {
      *generator = draw_cpu_generator(generator->isNone() ? default_generator(device_)
                                                          : generator->toGenerator());
    }
  }

  void leave(c10::IValue* results) {
    write_back();
    for (std::size_t i = 0; i < schema_.returns().size(); ++i) {
      map_tensors(results[i], [&](const at::Tensor& t) { return to_device(t); });
    }
    if (!accesses_.empty()) context_.access(current_stream(device_), schema_.name(), accesses_);
    if (traits_.checks_finite) context_.post(sim::CheckFinite{});
  }

  [[nodiscard]] c10::DeviceIndex device() const { return device_; }

 private:
  using Uses = std::vector<std::optional<Use>>;  // by argument
  struct TensorPair {
    at::Tensor device;
    at::Tensor host;
    bool is_mutable;  // by the schema, so the kernel may resize it
    Use use;
    bool repeated = false;
  };
  struct StoragePair {
    c10::Storage device;
    c10::Storage host;
  };

  // Empty if the op has no rules.
  Uses apply_use_rules(const c10::IValue* arguments) {
    Uses uses(traits_.uses.empty() ? 0 : schema_.arguments().size());
    for (const UseRule& rule : traits_.uses) {
      uses[rule.argument] = passes(rule.test, arguments[rule.tested]) ? rule.if_so : rule.otherwise;
    }
    return uses;
  }

  bool passes(UseRule::Test test, const c10::IValue& value) {
    if (test == UseRule::Test::always) return true;
    if (test == UseRule::Test::is_true) return value.toBool();
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    const at::Tensor& flag = value.toTensor();
    if (test == UseRule::Test::is_given || !flag.is_cuda()) return true;
    // A transfer may still be writing the flag.
    const sim::Access read = extent_of(flag, false);
    context_.access(current_stream(flag.get_device()), schema_.name(), {&read, 1});
    return std::ranges::any_of(std::span(sim::pointer_at(read.begin), read.size),
                               [](std::byte byte) { return byte != std::byte{}; });
  }

  void refuse_mix(c10::Device other) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two ",
                "devices, cuda:", static_cast<int>(device_), " and ", other, "! (in ",
                schema_.name(), ")");
  }

  void see(c10::DeviceIndex device) {
    device = resolve_device(device);
    if (device_ < 0) device_ = device;
    if (device_ == device) return;
    if (!traits_.mixes_devices) refuse_mix({c10::kCUDA, device});
    other_device_ = device;
  }

  void require_dense(const at::Tensor& tensor) const {
    TORCH_CHECK_NOT_IMPLEMENTED(
        tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
        "manyrank's devices hold dense tensors only, so they cannot run ", schema_.name());
  }

  at::Tensor to_host(const at::Tensor& tensor, bool is_mutable, Use use, bool is_index) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      has_cpu_tensor_ = true;
      has_cpu_operand_ |= (tensor.dim() > 0 || is_mutable) && !is_index;
      writes_cpu_ |= is_mutable;
      return tensor;
    }
    require_dense(tensor);
    see(tensor.get_device());
    TORCH_CHECK_NOT_IMPLEMENTED(!traits_.floats_only || !isIntegralType(tensor.scalar_type(), true),
                                "\"", schema_.name(), "\" not implemented for '",
                                tensor.scalar_type(), "' on CUDA");
    syncs_ |= is_index && tensor.scalar_type() == at::kBool && schema_.name() == "aten::index";

    // Arguments that are one tensor, or share a storage, must still do so on the CPU, or the
    // kernel's overlap checks go blind.
    if (const auto known = positions_.find(tensor.unsafeGetTensorImpl())) {
      TensorPair& pair = tensors_[*known];
      pair.is_mutable |= is_mutable;
      pair.use = std::max(pair.use, use);
      pair.repeated = true;
      return pair.host;
    }
    at::Tensor host = tensor_over(host_storage(tensor.storage()), c10::DispatchKey::CPU, tensor);
    positions_.add(tensor.unsafeGetTensorImpl(), tensors_.size());
    positions_.add(host.unsafeGetTensorImpl(), tensors_.size());
    tensors_.push_back({tensor, host, is_mutable, use});
    return host;
  }

  c10::Storage host_storage(const c10::Storage& device) {
    if (const auto known = positions_.find(device.unsafeGetStorageImpl())) {
      return storages_[*known].host;
    }
    c10::Storage host(c10::Storage::use_byte_size_t(), device.nbytes(),
                      c10::DataPtr(device.mutable_data(), c10::kCPU), c10::GetCPUAllocator(),
                      device.resizable());
    add_storages(device, host);
    return host;
  }

  void add_storages(const c10::Storage& device, const c10::Storage& host) {
    positions_.add(device.unsafeGetStorageImpl(), storages_.size());
    positions_.add(host.unsafeGetStorageImpl(), storages_.size());
    storages_.push_back({device, host});
  }

  void announce(const c10::IValue* arguments) {
    const sim::Stream stream = current_stream(device_);
    // A copy between devices orders their current streams both ways.
    if (other_device_ >= 0) context_.wait(stream, context_.record(current_stream(other_device_)));
    if (syncs_) context_.synchronize(stream);
    const TensorPair* picked = nullptr;
    for (const TensorPair& pair : tensors_) {
      if (traits_.picks && !pair.repeated && pair.host.is_same(arguments[0].toTensor())) {
        picked = &pair;
      } else if (pair.use != Use::none && pair.device.numel() != 0) {
        accesses_.push_back(footprint_of(pair.device, pair.use == Use::writes));
      }
    }
    context_.access(stream, schema_.name(), accesses_);
    accesses_.clear();
    // Only now may the indices be read: a transfer may have been writing them.
    if (picked != nullptr) {
      context_.access(stream, schema_.name(),
                      std::array{footprint_of(picked->device, picked->use == Use::writes,
                                              picks_of(arguments))});
    }
    if (syncs_) context_.synchronize(stream);
    if (other_device_ >= 0) context_.wait(current_stream(other_device_), context_.record(stream));
  }

  static Picks picks_of(const c10::IValue* arguments) {
    const at::Tensor& self = arguments[0].toTensor();
    Picks picks;
    const auto add = [&](std::int64_t dim, const c10::IValue& index) {
      if (!index.isTensor() || !index.toTensor().defined()) return true;
      auto found =
          dim >= 0 && dim < self.dim() ? picks_in(index.toTensor(), self.size(dim)) : std::nullopt;
      if (found) picks[dim] = std::move(*found);
      return found.has_value();
    };
    if (arguments[1].isInt()) {
      add(arguments[1].toInt() + (arguments[1].toInt() < 0 ? self.dim() : 0), arguments[2]);
      return picks;
    }
    if (arguments[1].isTensor()) {
      add(0, arguments[1]);
      return picks;
    }
    // A mask of several dimensions moves the indices that follow it.
    std::int64_t dim = 0;
    for (const c10::IValue& index : arguments[1].toListRef()) {
      if (!add(dim++, index)) break;
    }
    return picks;
  }

  // A kernel may resize an out= argument, which can move its bytes.
  void write_back() {
    for (const StoragePair& pair : storages_) {
      if (pair.host.data() == pair.device.data()) continue;
      pair.device.set_data_ptr_noswap(adopt(pair.host, pair.device.device().index()));
      pair.device.set_nbytes(pair.host.nbytes());
    }
    for (const TensorPair& pair : tensors_) {
      if (!pair.is_mutable) continue;
      c10::TensorImpl* const impl = pair.device.unsafeGetTensorImpl();
      const at::Tensor& host = pair.host;
      const c10::Storage storage = device_storage(host.storage());
      if (!storage.is_alias_of(impl->storage())) impl->set_storage_keep_dtype(storage);
      if (impl->sizes() != host.sizes() || impl->strides() != host.strides() ||
          impl->storage_offset() != host.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
        accesses_.push_back(footprint_of(pair.device, true));
      }
    }
  }

  c10::Storage device_storage(const c10::Storage& host) {
    if (const auto known = positions_.find(host.unsafeGetStorageImpl())) {
      return storages_[*known].device;
    }
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, device_),
                         device_allocator(), /*resizable=*/true);
    add_storages(storage, host);
    accesses_.push_back({sim::address_of(storage.data()), storage.nbytes(), true});
    return storage;
  }

  at::Tensor to_device(const at::Tensor& host) {
    if (!host.defined() || host.is_cuda() || writes_cpu_) return host;
    if (const auto known = positions_.find(host.unsafeGetTensorImpl()))
      return tensors_[*known].device;
    require_dense(host);
    return tensor_over(device_storage(host.storage()), c10::DispatchKey::CUDA, host);
  }

  const c10::FunctionSchema& schema_;
  const OpTraits& traits_;
  sim::Context& context_;
  bool syncs_;
  c10::DeviceIndex device_ = -1;
  c10::DeviceIndex other_device_ = -1;
  bool has_cpu_tensor_ = false;
  bool has_cpu_operand_ = false;  // more than a number or an index
  bool writes_cpu_ = false;
  c10::SmallVector<TensorPair, 6> tensors_;
  c10::SmallVector<StoragePair, 6> storages_;
  Positions positions_;  // in those two lists, of both halves of each pair
  c10::SmallVector<sim::Access, 6> accesses_;
};

}  // namespace

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, const OpTraits& traits) {
  const c10::FunctionSchema& schema = op.schema();
  HostCall call(schema, traits);
  call.enter(stack->data() + (stack->size() - schema.arguments().size()));
  {
    const DivertCpuAllocations divert(call.device());
    const c10::impl::ExcludeDispatchKeyGuard plain(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  call.leave(stack->data() + (stack->size() - schema.returns().size()));
}

}  // namespace manyrank::pytorch
