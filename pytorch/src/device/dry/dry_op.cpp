#include "device/dry/dry_op.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "device/allocator.h"
#include "device/dry/blank_tensors.h"
#include "device/dry/contents.h"
#include "device/dry/shapes.h"
#include "device/dry/sizes.h"
#include "device/dry/stand_ins.h"
#include "device/program_view.h"
#include "device/runtime.h"

namespace manyrank::pytorch::dry {
namespace {

// A larger block is filled only when something reads it.
constexpr std::size_t kMostBytesToFill = std::size_t{64} << 10U;

// A map of which tokens go to which experts is computed up to this size, since all counts follow.
constexpr std::size_t kMostBytesOfMap = std::size_t{256} << 20U;

constexpr const char* kGuessedShape =
    "has a shape that depends on values which were not computed. Choices such as topk's were "
    "spread evenly, and a mask that was not computed took all elements";
constexpr const char* kGuessedCount =
    "reads whole numbers that depend on values which were not computed. Those read as 1, and "
    "choices such as topk's were spread evenly";
constexpr const char* kGuessedCopy =
    "copies tensors that were not computed to the CPU, so a file that is written from them is no "
    "real checkpoint";

void notice_once(sim::SiteId site, const char* text) {
  static thread_local std::set<std::pair<sim::SiteId, const char*>> sent;
  if (sent.emplace(site, text).second) job_context().post(sim::Notice{text, site});
}

bool is_whole(const at::Tensor& tensor) { return isIntegralType(tensor.scalar_type(), false); }

class DryOp {
 public:
  DryOp(const TensorOp& op, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.handle.schema()),
        kind_(op.traits->dry_kind),
        stack_(stack),
        arguments_(stack.end() - std::ssize(schema_.arguments()), stack.end()),
        overwrites_(op.traits->copies || kind_ == OpKind::fills || kind_ == OpKind::draws ||
                    schema_.name() == kSkippedKernel ||
                    std::ranges::any_of(schema_.arguments(), &c10::Argument::is_out)) {}

  void run() {
    const GuessedSizes sizes(op_, arguments_);
    if (sizes.are_any() && !ProgramView::current()->is_printing())
      notice_once(op_.site, kGuessedShape);
    for (const Argument& argument : op_.aliases.arguments()) {
      is_real_ &= is_replaced(argument) || Block(argument.host).contents().is_real();
    }
    if (!is_real_) notice_reads();
    if (!can_compute() || !compute()) plan();
    if (!is_real_ && is_choice() && make_readable(stack_.back().toTensor())) {
      spread_choices(op_, arguments_, stack_.back().toTensor());
    }
  }

 private:
  using Argument = HostAliases::Argument;

  // Nothing is left of what its block has held.
  [[nodiscard]] bool is_replaced(const Argument& argument) const {
    return overwrites_ && argument.use == Use::writes && !argument.is_repeated &&
           fills_storage(argument.host);
  }

  // Whether the op writes a large tensor that routing needs: a map of tokens and experts, or a copy
  // of that or of the choices in another type.
  [[nodiscard]] bool serves_routing() const {
    if (kind_ != OpKind::scatters && !op_.traits->copies) return false;
    const at::Tensor& target = arguments_[0].toTensor();
    if (!op_.aliases.is_alias(target) || !fills_storage(target)) return false;
    if (kind_ == OpKind::scatters)
      return !target.is_floating_point() && target.nbytes() <= kMostBytesOfMap;
    const at::Tensor& source = arguments_[1].toTensor();
    return op_.aliases.is_alias(source) && is_whole(source) &&
           target.nbytes() <=
               std::max(kMostSmallBytes, target.is_floating_point() ? 0 : source.nbytes());
  }

  // Such as the zeros of that map, or the ones with which a router counts.
  [[nodiscard]] bool is_known_for_routing(const Block& block) const {
    if (kind_ != OpKind::scatters || !block.contents().is_real()) return false;
    return block.data() == Block(arguments_[0].toTensor()).data() ? serves_routing()
                                                                  : block.size() <= kMostSmallBytes;
  }

  // max and min are choices too, in the forms that also return positions.
  [[nodiscard]] bool is_choice() const {
    const bool has_positions = kind_ == OpKind::summarizes && schema_.returns().size() == 2;
    return (kind_ == OpKind::chooses || has_positions) &&
           arguments_[0].toTensor().is_floating_point();
  }

  // The result then needs no bytes either.
  [[nodiscard]] bool tests_unfilled_blocks() const {
    const auto is_unfilled = [](const Argument& argument) {
      const Block block(argument.host);
      return block.size() > kMostBytesToFill && !block.contents().is_stored;
    };
    return std::ranges::all_of(op_.aliases.arguments(), is_unfilled) && is_test(op_);
  }

  [[nodiscard]] bool can_compute() const {
    if (schema_.name() == kSkippedKernel || tests_unfilled_blocks()) return false;
    return std::ranges::all_of(op_.aliases.arguments(), [&](const Argument& argument) {
      const at::Tensor& tensor = argument.host;
      const Block block(tensor);
      if (!is_replaced(argument)) {
        return (block.can_store() || is_known_for_routing(block)) &&
               (tensor.nbytes() <= block.size() || is_small(tensor.nbytes(), tensor.scalar_type()));
      }
      if (kind_ == OpKind::fills && block.size() > kMostBytesToFill) return false;
      return block.is_small() || serves_routing();
    });
  }

  // False if a result is large after all, or if the kernel refuses values that are not real.
  bool compute() {
    std::size_t bytes = 0;
    for (const Argument& argument : op_.aliases.arguments()) {
      if (!is_replaced(argument)) Block(argument.host).store();
      bytes += argument.host.nbytes();
    }
    const std::size_t height = stack_.size() - arguments_.size();
    // A sum of flags first copies them as 64-bit integers.
    const LimitCpuAllocations limit(std::max(kMostSmallBytes, sizeof(std::int64_t) * bytes));
    try {
      run_host_kernel(op_, stack_);
    } catch (const std::exception&) {
      if (is_real_ && !limit.was_exceeded()) throw;
      stack_.resize(height);
      stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
      return false;
    }
    const Origin origin = is_real_ ? Origin::real : Origin::stand_in;
    for_each_written([&](const at::Tensor& tensor, bool is_new) {
      const Block block(tensor);
      if (!block.is_small() && !serves_routing() && fills_storage(tensor)) return block.set({});
      const bool is_flags = tensor.scalar_type() == at::kBool && tensor.numel() != 0;
      block.set({true, origin, is_flags && !*tensor.const_data_ptr<bool>() ? 0 : 1});
      // A program must not take 0 / 0 of two stand-ins for a NaN of its own.
      if (!is_real_ && is_new && tensor.is_floating_point() && tensor.itemsize() > 1 &&
          fills_storage(tensor)) {
        tensor.nan_to_num_(1, 1, 1);
      }
    });
    return true;
  }

  void plan() {
    if (kind_ == OpKind::reads_item || kind_ == OpKind::compares_all) return answer();
    for (const ArgumentCheck check : op_.traits->dry_checks) check({schema_, arguments_});
    const Contents stand_in = stand_in_for(op_, arguments_);
    is_real_ = stand_in.is_real();
    if (!make_sized_results(op_, stack_)) {
      make_results(op_, stack_,
                   [](std::size_t size) { return c10::GetCPUAllocator()->allocate(size); });
    }
    if (op_.traits->copies && op_.returns_cpu_tensors)
      return fill_on_cpu(arguments_[0].toTensor(), stand_in);
    for_each_written([&](const at::Tensor& tensor, bool is_new) {
      leave(tensor, stand_in, is_new || overwrites_ || !Block(tensor).was_written());
    });
    if (kind_ == OpKind::solves) leave(stack_.back().toTensor(), {.value = 0}, true);
    if (kind_ == OpKind::counts && make_readable(stack_.back().toTensor())) {
      spread_counts(stack_.back().toTensor(), arguments_[0].toTensor().numel());
    }
  }

  // For the two ops that return a number.
  void answer() {
    const at::Tensor& self = arguments_[0].toTensor();
    torch::jit::drop(stack_, arguments_.size());
    if (kind_ == OpKind::compares_all)
      return void(stack_.emplace_back(self.is_same_size(arguments_[1].toTensor())));
    stack_.emplace_back(at::empty({}, self.dtype()).fill_(Block(self).contents().value).item());
  }

  // A small tensor that the op would only change keeps its values, as a loss scaler's flag does.
  static void leave(const at::Tensor& tensor, const Contents& stand_in, bool is_overwritten) {
    const Block block(tensor);
    const Contents before = block.contents();
    if (fills_storage(tensor) && (is_overwritten || !block.can_store())) return block.set(stand_in);
    if (!make_readable(tensor)) {
      const bool is_same = before.value.toComplexDouble() == stand_in.value.toComplexDouble();
      return block.set({false, Origin::stand_in, is_same ? before.value : 1});
    }
    if (is_overwritten) tensor.fill_(stand_in.value);
    block.set({true, before.is_real() && stand_in.is_real() ? Origin::real : Origin::stand_in});
  }

  // The second argument of `use` says whether the tensor is a new one.
  void for_each_written(const auto& use) const {
    for (const Argument& argument : op_.aliases.arguments()) {
      if (argument.use == Use::writes) use(argument.host, false);
    }
    if (op_.returns_cpu_tensors) return;
    for (const c10::IValue& result : std::span(stack_).last(schema_.returns().size())) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (tensor.is_cpu() && tensor.has_storage() && !op_.aliases.has_bytes_of(tensor))
          use(tensor, true);
      });
    }
  }

  void notice_reads() const {
    const bool copies_out = op_.traits->copies && op_.returns_cpu_tensors;
    if (!copies_out && kind_ != OpKind::reads_item) return;
    const at::Tensor& source = op_.aliases.arguments().front().host;
    if (source.nbytes() > kMostBytesToFill) {
      notice_once(op_.site, kGuessedCopy);
    } else if (is_whole(source) && source.itemsize() > 1) {
      notice_once(op_.site, kGuessedCount);
    }
  }

  const TensorOp& op_;
  const c10::FunctionSchema& schema_;
  OpKind kind_;
  torch::jit::Stack& stack_;
  const torch::jit::Stack arguments_;
  bool overwrites_;
  bool is_real_ = true;  // all that the op reads
};

}  // namespace

void run_kernel(const TensorOp& op, torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard plain(kAboveKernels);
  const at::DisableRecordFunctionGuard unobserved;
  DryOp(op, stack).run();
}

bool pass_contents(const at::TensorBase& from, const at::TensorBase& to) {
  if (!is_on()) return true;
  const Contents contents = Block(from).contents();
  Block(to).set(contents);
  return contents.is_stored;
}

}  // namespace manyrank::pytorch::dry
