#include <algorithm>

#include "device/allocator.h"
#include "device/dry/contents.h"
#include "device/dry/dry_op.h"
#include "device/footprint.h"
#include "device/generator.h"
#include "device/op.h"
#include "device/pinned_uses.h"
#include "device/runtime.h"
#include "device/trail.h"
#include "device/widened.h"
#include "training/training_watch.h"

namespace manyrank::pytorch {
namespace {

// The parts of `self` that an indexing op uses. Its arguments are on the CPU.
Picks picks_of(const c10::IValue* arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  Picks picks;
  const auto add = [&](std::int64_t dim, const c10::IValue& index) {
    if (!index.isTensor() || !index.toTensor().defined()) return true;
    if (dry::is_on() && !dry::Block(index.toTensor()).contents().is_stored) return false;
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
    const sim::TensorWork work = context_.begin_work();
    announce();
    TrainingWatch* const watch = TrainingWatch::of_this_thread();
    const Lineage::Links links = watch != nullptr ? watch->before_op(op_) : Lineage::Links();
    stack.insert(stack.end(), std::move_iterator(op_.arguments.begin()),
                 std::move_iterator(op_.arguments.end()));
    {
      // Meanwhile the CPU allocator hands out device memory, so that results need no copy.
      const DivertCpuAllocations divert(device_);
      dry::is_on() ? dry::run_kernel(op_, stack) : run_host_kernel(op_, stack);
    }
    const auto results = std::span(stack).last(op_.handle.schema().returns().size());
    op_.destinations != nullptr ? deliver(results) : bring_back(results);
    if (watch != nullptr) watch->after_op(op_, results, links);
    if (op_.syncs && !results.empty()) trail::note_read(results.front(), op_.traits->copies);
    trail::note_op();
    if (op_.traits->checks_finite) context_.post(sim::CheckFinite{});
  }

 private:
  // Holds the thread while a transfer uses the bytes. Only then may their values be read.
  void access(std::span<const sim::Access> accesses) {
    context_.access(op_.stream, name_, op_.site, accesses);
  }

  void announce() {
    if (op_.syncs) report_sync();
    for (const FlaggedUse& flagged : op_.flagged_uses) {
      const Use use = is_nonzero(flagged.flag) ? flagged.if_so : flagged.otherwise;
      if (use != Use::none)
        op_.accesses.push_back(footprint_of(flagged.tensor, use == Use::writes));
    }
    if (op_.peer_stream) context_.wait(op_.stream, context_.record(*op_.peer_stream));
    if (op_.syncs) context_.synchronize(op_.stream);
    access(op_.accesses);
    if (op_.takes_cpu_tensors) announce_pinned_uses(op_);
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
    if (!dry::make_readable(flag)) return true;
    return std::ranges::any_of(std::span(sim::pointer_at(read.begin), read.size),
                               [](std::byte byte) { return byte != std::byte{}; });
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

  // A kernel may also have moved an out= argument, which a graph must find where it was.
  void deliver(std::span<c10::IValue> results) {
    for (const HostAliases::Argument& argument : op_.aliases.arguments()) {
      if (argument.is_mutable && argument.host.const_data_ptr() != argument.device.const_data_ptr())
        copy_to(argument.device, argument.host);
    }
    auto next = op_.destinations->begin();
    for (c10::IValue& result : results) {
      map_tensors(result, [&](const at::Tensor& host) {
        if (next == op_.destinations->end()) return host;
        if (const at::Tensor& destination = *next++; destination.defined())
          copy_to(destination, host);
        return host;
      });
    }
  }

  void copy_to(const at::Tensor& destination, const at::Tensor& host) {
    TORCH_CHECK(host.defined() && host.sizes() == destination.sizes(), "A CUDA graph cannot hold ",
                name_, ": the shape of its result depends on values");
    if (host.numel() == 0) return;
    access(std::array{footprint_of(destination, true)});
    if (!dry::pass_contents(host, destination)) return;
    const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
    const at::DisableRecordFunctionGuard unobserved;
    at::Tensor to = HostAliases().add_argument(destination, true, Use::writes);
    at::Tensor from = host;
    // copy_ refuses to write an expanded result.
    for (std::int64_t dim = 0; dim < to.dim(); ++dim) {
      if (to.stride(dim) != 0) continue;
      to = to.narrow(dim, 0, 1);
      from = from.narrow(dim, 0, 1);
    }
    to.copy_(from);
  }

  TensorOp& op_;
  const std::string& name_;
  sim::Context& context_;
  c10::DeviceIndex device_;
};

}  // namespace

void run_op(TensorOp&& op, torch::jit::Stack& stack) { OpRunner(op).run(stack); }

void run_host_kernel(const TensorOp& op, torch::jit::Stack& stack) {
  const auto device = static_cast<c10::DeviceIndex>(op.stream.device);
  if (op.generator_argument) {
    c10::IValue& given =
        std::span(stack).last(op.handle.schema().arguments().size())[*op.generator_argument];
    if (given.isNone()) given = default_generator(device);
    if (op.traits->kernel == nullptr) given = draw_cpu_generator(given.toGenerator());
  }
  const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
  if (op.traits->kernel == nullptr) {
    return run_cpu_kernel(op.handle, stack, op.traits->widened_types);
  }
  // To the profiler and to parity it is one op, as it is on a GPU.
  const at::DisableRecordFunctionGuard unobserved;
  op.traits->kernel(op.handle, stack, device);
}

}  // namespace manyrank::pytorch
