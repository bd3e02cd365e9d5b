#include "distributed/partial_gloo.h"

#include <algorithm>
#include <map>

#include "distributed/checked_gloo.h"
#include "distributed/host_channel.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

class FinishedWork final : public c10d::Work {
 public:
  explicit FinishedWork(Tensors results) : results_(std::move(results)) { finish(); }

  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(c10::IValue(results_));
    return future;
  }

 private:
  Tensors results_;
};

Tensors only_list(const std::vector<Tensors>& lists) {
  return lists.empty() ? Tensors() : lists[0];
}

class PartialGloo final : public c10d::Backend {
 public:
  PartialGloo(c10::intrusive_ptr<Backend> gloo, const fakecomm::GlooGroup& group)
      : Backend(group.rank, static_cast<int>(group.members.size())),
        gloo_(std::move(gloo)),
        group_(group),
        channel_({group.id, group.title(), group.world, group.members, rank_, size_},
                 "creating the process group") {}

  const std::string getBackendName() const override { return gloo_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return 0; }

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& /*options*/) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return partial_gloo(
        gloo_, part_of(group_, ranks, ++splits_[ranks], static_cast<int>(own - ranks.begin())));
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run(call_for(Op::broadcast, only_tensor(tensors), options.rootRank), tensors, tensors);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run(reduction_for(Op::all_reduce, only_tensor(tensors), options.reduceOp), tensors,
               tensors);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run(reduction_for(Op::reduce, only_tensor(tensors), options.reduceOp, options.rootRank),
               tensors, tensors);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    return run(call_for(Op::all_gather, only_tensor(inputs)), inputs, only_list(outputs));
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& /*options*/) override {
    return run(call_for(Op::all_gather, input), {input}, {output});
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run(reduction_for(Op::reduce_scatter, output, options.reduceOp), {input}, {output});
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return run(reduction_for(Op::reduce_scatter, only_tensor(outputs), options.reduceOp),
               only_list(inputs), outputs);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return run(call_for(Op::gather, only_tensor(inputs), options.rootRank), inputs,
               only_list(outputs));
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return run(call_for(Op::scatter, only_tensor(outputs), options.rootRank), only_list(inputs),
               outputs);
  }
  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    return run({.op = Op::barrier}, {}, {});
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all*/) override {
    barrier(options);
  }

  WorkPtr alltoall_base(at::Tensor& /*output*/, at::Tensor& /*input*/,
                        std::vector<std::int64_t>& /*output_sizes*/,
                        std::vector<std::int64_t>& /*input_sizes*/,
                        const c10d::AllToAllOptions& /*options*/) override {
    refuse("all_to_all");
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    for (const at::Tensor& tensor : tensors)
      run(reduction_for(Op::all_reduce, tensor, options.reduceOp), {tensor}, {tensor});
    return c10::make_intrusive<FinishedWork>(tensors);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    for (std::size_t index = 0; index < inputs.size(); ++index)
      _allgather_base(outputs.at(index), inputs[index], options);
    return c10::make_intrusive<FinishedWork>(outputs);
  }
  WorkPtr send(Tensors& /*tensors*/, int /*peer*/, int /*tag*/) override { refuse("send"); }
  WorkPtr recv(Tensors& /*tensors*/, int /*peer*/, int /*tag*/) override { refuse("recv"); }
  WorkPtr recvAnysource(Tensors& /*tensors*/, int /*tag*/) override { refuse("recv"); }

 private:
  using Op = fakecomm::Op;

  [[noreturn]] static void refuse(const char* what) {
    C10_THROW_ERROR(NotImplementedError, c10::str("manyrank has no ", what,
                                                  " over Gloo in a group of which not all ranks "
                                                  "run. Add the others with --run-ranks."));
  }

  WorkPtr run(fakecomm::Call call, const Tensors& inputs, const Tensors& outputs) {
    const auto dense = [](Tensors tensors) {
      for (at::Tensor& tensor : tensors) tensor = tensor.contiguous();
      return tensors;
    };
    const Tensors in = dense(inputs);
    const Tensors out = dense(outputs);
    call.in = buffers_of(in);
    call.out = buffers_of(out);
    channel_.run(std::move(call));
    for (std::size_t index = 0; index < out.size(); ++index) {
      if (!out[index].is_same(outputs[index])) outputs[index].copy_(out[index]);
    }
    return c10::make_intrusive<FinishedWork>(outputs);
  }

  c10::intrusive_ptr<Backend> gloo_;
  fakecomm::GlooGroup group_;
  HostChannel channel_;
  std::map<std::vector<int>, int> splits_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> partial_gloo(c10::intrusive_ptr<c10d::Backend> gloo,
                                               const fakecomm::GlooGroup& group) {
  return c10::make_intrusive<PartialGloo>(std::move(gloo), group);
}

}  // namespace manyrank::pytorch
