#include <algorithm>

#include "device/allocator.h"
#include "device/footprint.h"
#include "device/generator.h"
#include "device/op.h"
#include "device/runtime.h"

namespace manyrank::pytorch {
namespace {

// The parts of `self` that an indexing op uses. Its arguments are on the CPU.
Picks picks_of(const c10::IValue* arguments) {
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

class OpRunner {
 public:
  explicit OpRunner(TensorOp& op)
      : op_(op),
        name_(op.handle.schema().name()),
        context_(device_owner()),
        device_(static_cast<c10::DeviceIndex>(op.stream.device)) {}

  void run(torch::jit::Stack& stack) {
    announce();
    if (op_.generator_argument) {
      c10::IValue& given = op_.arguments[*op_.generator_argument];
      if (given.isNone()) given = default_generator(device_);
      if (op_.traits->kernel == nullptr) given = draw_cpu_generator(given.toGenerator());
    }
    stack.insert(stack.end(), std::move_iterator(op_.arguments.begin()),
                 std::move_iterator(op_.arguments.end()));
    run_cpu_kernel(stack);
    bring_back(std::span(stack).last(op_.handle.schema().returns().size()));
    if (op_.traits->checks_finite) context_.post(sim::CheckFinite{});
  }

 private:
  // Holds the thread while a transfer uses the bytes. Only then may their values be read.
  void access(std::span<const sim::Access> accesses) {
    context_.access(op_.stream, name_, op_.site, accesses);
  }

  void announce() {
    for (const FlaggedUse& flagged : op_.flagged_uses) {
      const Use use = is_nonzero(flagged.flag) ? flagged.if_so : flagged.otherwise;
      if (use != Use::none)
        op_.accesses.push_back(footprint_of(flagged.tensor, use == Use::writes));
    }
    if (op_.peer_stream) context_.wait(op_.stream, context_.record(*op_.peer_stream));
    if (op_.syncs) context_.synchronize(op_.stream);
    access(op_.accesses);
    if (op_.indexed) {
      access(std::array{footprint_of(op_.indexed->device, op_.indexed->use == Use::writes,
                                     picks_of(op_.arguments.data()))});
    }
    if (op_.syncs) context_.synchronize(op_.stream);
    if (op_.peer_stream) context_.wait(*op_.peer_stream, context_.record(op_.stream));
  }

  bool is_nonzero(const at::Tensor& flag) {
    const sim::Access read = extent_of(flag, false);
    access({&read, 1});
    return std::ranges::any_of(std::span(sim::pointer_at(read.begin), read.size),
                               [](std::byte byte) { return byte != std::byte{}; });
  }

  // Meanwhile the CPU allocator hands out device memory, so that results need no copy.
  void run_cpu_kernel(torch::jit::Stack& stack) const {
    const DivertCpuAllocations divert(device_);
    const c10::impl::ExcludeDispatchKeyGuard plain(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    if (op_.traits->kernel == nullptr) {
      return op_.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    // To the profiler and to parity it is one op, as it is on a GPU.
    const at::DisableRecordFunctionGuard unobserved;
    op_.traits->kernel(op_.handle, stack, device_);
  }

  void bring_back(std::span<c10::IValue> results) {
    c10::SmallVector<sim::Access, 4> written;
    op_.aliases.write_back(device_, written);
    for (c10::IValue& result : results) {
      map_tensors(result, [&](const at::Tensor& host) {
        if (!host.defined() || host.is_cuda() || op_.returns_cpu_tensors) return host;
        require_dense(host, name_);
        return op_.aliases.device_result(host, device_, written);
      });
    }
    if (!written.empty()) access(written);
  }

  TensorOp& op_;
  const std::string& name_;
  sim::Context& context_;
  c10::DeviceIndex device_;
};

}  // namespace

void run_op(TensorOp&& op, torch::jit::Stack& stack) { OpRunner(op).run(stack); }

}  // namespace manyrank::pytorch
