#include "distributed/checked_gloo.h"

#include <c10/core/ScalarType.h>

#include <array>

#include "device/program_view.h"
#include "device/runtime.h"
#include "device/trail.h"
#include "distributed/gloo_work.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

using fakecomm::GlooCall;

// Gloo refuses an empty list, so its call need only be harmless.
GlooCall gloo_call(fakecomm::Op op, c10::ArrayRef<at::Tensor> parts, std::int64_t peer = 0) {
  GlooCall call{.op = op, .peer = static_cast<int>(peer)};
  if (parts.empty()) return call;
  call.type = c10::getDtypeNames(parts.front().scalar_type()).first;
  call.width = parts.front().element_size();
  for (const at::Tensor& part : parts) call.count += part.numel();
  return call;
}

// Of a list with one tensor for each device of the rank, only one travels.
c10::ArrayRef<at::Tensor> first_of(const Tensors& tensors) {
  return {tensors.data(), std::min<std::size_t>(tensors.size(), 1)};
}

GlooCall gloo_reduction(fakecomm::Op op, c10::ArrayRef<at::Tensor> parts,
                        const c10d::ReduceOp& reduce, std::int64_t root = 0) {
  constexpr std::array kNames{"sum", "avg", "prod", "min", "max", "band", "bor", "bxor"};
  GlooCall call = gloo_call(op, parts, root);
  call.reduce_op = reduce.op_ < kNames.size() ? kNames.at(reduce.op_) : "premul_sum";
  if (!parts.empty() && parts.front().is_sparse()) call.variant = "sparse_all_reduce";
  return call;
}

std::vector<std::uint64_t> block_sizes(const at::Tensor& tensor,
                                       const std::vector<std::int64_t>& rows, int ranks) {
  std::vector<std::uint64_t> sizes(rows.empty() ? ranks : 0, tensor.numel() / ranks);
  const bool has_rows = tensor.dim() != 0 && tensor.size(0) != 0;
  for (const std::int64_t count : rows) {
    sizes.push_back(has_rows ? count * (tensor.numel() / tensor.size(0)) : 0);
  }
  return sizes;
}

std::vector<std::uint64_t> block_sizes(const Tensors& tensors) {
  std::vector<std::uint64_t> sizes;
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.numel());
  return sizes;
}

GlooCall gloo_exchange(c10::ArrayRef<at::Tensor> inputs, std::vector<std::uint64_t> sends,
                       std::vector<std::uint64_t> expects) {
  GlooCall call = gloo_call(fakecomm::Op::all_to_all, inputs);
  call.count = 0;
  call.sends = std::move(sends);
  call.expects = std::move(expects);
  return call;
}

// A forked child has a copy of the group, and must not speak for its parent.
bool is_of_this_process(const fakecomm::GlooMember& member) {
  return job_context_if_joined() == &member.context();
}

std::shared_ptr<fakecomm::GlooMember> join_gloo(fakecomm::GlooGroup group) {
  return {new fakecomm::GlooMember(job_context(), std::move(group)),
          [](const fakecomm::GlooMember* member) {
            if (is_of_this_process(*member)) member->leave();
            delete member;
          }};
}

class CheckedGloo final : public c10d::Backend {
 public:
  CheckedGloo(c10::intrusive_ptr<Backend> gloo, fakecomm::GlooGroup group)
      : Backend(gloo->getRank(), gloo->getSize()),
        member_(join_gloo(std::move(group))),
        gloo_(std::move(gloo)) {}

  [[nodiscard]] const c10::intrusive_ptr<Backend>& real() const { return gloo_; }

  const std::string getBackendName() const override { return gloo_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  bool supportsSplitting() const override { return gloo_->supportsSplitting(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
  c10d::ErrorType getError() override { return gloo_->getError(); }
  void enableCollectivesTiming() override { gloo_->enableCollectivesTiming(); }
  void shutdown() override { gloo_->shutdown(); }
  void abort() override { gloo_->abort(); }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    fakecomm::GlooGroup group = part_of(member_->group(), ranks, ++splits_[ranks], 0);
    member_->context().use_store(group.id, /*writes=*/true);
    c10::intrusive_ptr<Backend> child = gloo_->split(store, ranks, options);
    if (!child) return nullptr;
    member_->context().use_store(group.id, /*writes=*/false);
    group.rank = child->getRank();
    return check_gloo(std::move(child), std::move(group));
  }

  c10::intrusive_ptr<Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                    const c10::intrusive_ptr<Options>& options, const int& rank,
                                    const int& size) override {
    member_->context().post(sim::NoteUnchecked{"a merged gloo group"});
    return gloo_->merge(store, options, rank, size);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(gloo_call(Op::broadcast, first_of(tensors), options.rootRank),
                      &Backend::broadcast, options, tensors);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective(gloo_reduction(Op::all_reduce, first_of(tensors), options.reduceOp),
                      &Backend::allreduce, options, tensors);
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective(gloo_reduction(Op::all_reduce, first_of(tensors), options.reduceOp),
                      &Backend::allreduce_sparse, options, tensors);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return collective(gloo_reduction(Op::all_reduce, tensors, options.reduceOp),
                      &Backend::allreduce_coalesced, options, tensors);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective(
        gloo_reduction(Op::reduce, first_of(tensors), options.reduceOp, options.rootRank),
        &Backend::reduce, options, tensors);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return collective(gloo_call(Op::all_gather, inputs), &Backend::allgather, options, outputs,
                      inputs);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return collective(gloo_call(Op::all_gather, input), &Backend::_allgather_base, options, output,
                      input);
  }
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return collective(gloo_call(Op::all_gather, inputs), &Backend::allgather_coalesced, options,
                      outputs, inputs);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return collective(gloo_call(Op::all_gather, inputs), &Backend::allgather_into_tensor_coalesced,
                      options, outputs, inputs);
  }
  // The blocks of a list may differ in size, so the members agree only on their sum.
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return collective(
        gloo_reduction(Op::reduce_scatter, inputs.empty() ? outputs : inputs[0], options.reduceOp),
        &Backend::reduce_scatter, options, outputs, inputs);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return collective(gloo_reduction(Op::reduce_scatter, input, options.reduceOp),
                      &Backend::_reduce_scatter_base, options, output, input);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return collective(gloo_reduction(Op::reduce_scatter, inputs, options.reduceOp),
                      &Backend::reduce_scatter_tensor_coalesced, options, outputs, inputs);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return collective(gloo_call(Op::gather, inputs, options.rootRank), &Backend::gather, options,
                      outputs, inputs);
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return collective(gloo_call(Op::scatter, outputs, options.rootRank), &Backend::scatter, options,
                      outputs, inputs);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return collective(gloo_exchange(input, block_sizes(input, input_sizes, size_),
                                    block_sizes(output, output_sizes, size_)),
                      &Backend::alltoall_base, options, output, input, output_sizes, input_sizes);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return collective(gloo_exchange(inputs, block_sizes(inputs), block_sizes(outputs)),
                      &Backend::alltoall, options, outputs, inputs);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return collective({.op = Op::barrier}, &Backend::barrier, options);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return pair(gloo_call(Op::send, tensors, peer), tag,
                [&] { return gloo_->send(tensors, peer, tag); });
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    if (peer < 0) return gloo_->recv(tensors, peer, tag);
    return pair(gloo_call(Op::recv, tensors, peer), tag,
                [&] { return gloo_->recv(tensors, peer, tag); });
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return pair(gloo_call(Op::recv, tensors, GlooCall::kAnyPeer), tag,
                [&] { return gloo_->recvAnysource(tensors, tag); });
  }

  // This one has no work: Gloo's function itself waits.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all) override {
    if (!is_of_this_process(*member_)) return gloo_->monitoredBarrier(options, wait_all);
    const auto call = enter({.op = Op::barrier, .variant = "monitored_barrier"}, [] {});
    call->await_partners(timeout_or_usual(options.timeout));
    try {
      gloo_->monitoredBarrier(options, wait_all);
    } catch (...) {
      call->fail();
      throw;
    }
    call->succeed();
  }

 private:
  using Op = fakecomm::Op;

  std::chrono::milliseconds timeout_or_usual(std::chrono::milliseconds given) {
    return given.count() > 0 ? given : gloo_->getBackendOptions()->timeout;
  }

  std::shared_ptr<StartedGlooCall> enter(GlooCall call, c10::function_ref<void()> start) {
    call.site = calling_context().caller_site();
    call.owner = ProgramView::current()->owner_of_call();
    trail::flush();
    member_->enter(call);
    try {
      start();
    } catch (...) {
      member_->retract(call);
      throw;
    }
    member_->start(call);
    return std::make_shared<StartedGlooCall>(member_, std::move(call));
  }

  WorkPtr run(GlooCall call, std::chrono::milliseconds timeout,
              c10::function_ref<WorkPtr()> start) {
    const bool takes_any_peer = call.op == Op::recv && call.peer == GlooCall::kAnyPeer;
    // Gloo has its own error for a peer that is not in the group.
    const bool has_peer = takes_any_peer || (call.peer >= 0 && call.peer < size_);
    if (!has_peer || !is_of_this_process(*member_)) return start();
    WorkPtr work;
    auto started = enter(std::move(call), [&] { work = start(); });
    return watch_gloo_work(std::move(work), std::move(started), timeout_or_usual(timeout));
  }

  template <typename Method, typename CallOptions, typename... Arguments>
  WorkPtr collective(GlooCall call, Method method, const CallOptions& options,
                     Arguments&... arguments) {
    return run(std::move(call), options.timeout,
               [&] { return (gloo_.get()->*method)(arguments..., options); });
  }

  WorkPtr pair(GlooCall call, int tag, c10::function_ref<WorkPtr()> start) {
    call.tag = tag;
    return run(std::move(call), {}, start);
  }

  std::shared_ptr<fakecomm::GlooMember> member_;  // leaves once Gloo has closed its connections
  c10::intrusive_ptr<Backend> gloo_;
  std::map<std::vector<int>, int> splits_;
};

}  // namespace

fakecomm::GlooGroup part_of(const fakecomm::GlooGroup& parent, const std::vector<int>& ranks,
                            int number, int own_rank) {
  fakecomm::GlooGroup group{c10::str(parent.id, "/split"), parent.world, {}, own_rank};
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < std::ssize(parent.members), "rank ", rank,
                      " is not in the group to split");
    group.id += c10::str("/", rank);
    group.members.push_back(parent.members[rank]);
  }
  group.id += c10::str("/", number);
  return group;
}

c10::intrusive_ptr<c10d::Backend> check_gloo(c10::intrusive_ptr<c10d::Backend> gloo,
                                             fakecomm::GlooGroup group) {
  return c10::make_intrusive<CheckedGloo>(std::move(gloo), std::move(group));
}

c10::intrusive_ptr<c10d::Backend> gloo_inside(const c10::intrusive_ptr<c10d::Backend>& backend) {
  const auto* const checked = dynamic_cast<CheckedGloo*>(backend.get());
  return checked != nullptr ? checked->real() : c10::intrusive_ptr<c10d::Backend>();
}

}  // namespace manyrank::pytorch
