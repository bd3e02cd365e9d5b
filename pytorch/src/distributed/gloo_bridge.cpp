#include "distributed/gloo_bridge.h"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device/dry/contents.h"
#include "device/footprint.h"
#include "device/runtime.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

// Gloo's work, with the device tensors as its result.
class BridgedWork final : public c10d::Work {
 public:
  BridgedWork(WorkPtr gloo, Tensors results)
      : gloo_(std::move(gloo)), results_(std::move(results)) {}

  bool isCompleted() override { return gloo_->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return gloo_->wait(timeout); }
  int sourceRank() const override { return gloo_->sourceRank(); }
  Tensors result() override { return results_; }
  // Waits, so that callbacks run on the rank's thread and not on one of Gloo's.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    gloo_->wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(c10::IValue(results_));
    return future;
  }

 private:
  WorkPtr gloo_;
  Tensors results_;
};

// Keeps the bytes alive for as long as Gloo holds the alias.
at::Tensor on_host(const at::Tensor& tensor, bool writes) {
  if (!tensor.is_cuda()) return tensor;
  const sim::Stream stream = current_stream(tensor.device().index());
  const sim::Access access = footprint_of(tensor, writes);
  device_context().access(stream, "gloo", {&access, 1});
  TORCH_CHECK_NOT_IMPLEMENTED(dry::make_readable(tensor),
                              "A dry run cannot give Gloo a large GPU tensor, since that has no "
                              "bytes. Use the backend \"nccl\".");
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr bytes(
      storage.mutable_data(), new c10::Storage(storage),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
  return tensor_over({c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes)},
                     c10::DispatchKey::CPU, tensor);
}

template <typename T>
std::vector<T> on_host(const std::vector<T>& items, bool writes) {
  std::vector<T> converted;
  converted.reserve(items.size());
  for (const T& item : items) converted.push_back(on_host(item, writes));
  return converted;
}

Tensors flattened(const at::Tensor& tensor) { return {tensor}; }
Tensors flattened(const Tensors& tensors) { return tensors; }
Tensors flattened(const std::vector<Tensors>& lists) {
  return lists.empty() ? Tensors() : lists[0];
}

class GlooBridge final : public c10d::Backend {
 public:
  explicit GlooBridge(c10::intrusive_ptr<Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  const std::string getBackendName() const override { return gloo_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return in_place(&Backend::broadcast, tensors, options);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return in_place(&Backend::allreduce, tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return in_place(&Backend::allreduce_coalesced, tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return in_place(&Backend::reduce, tensors, options);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return across(&Backend::allgather, outputs, inputs, options);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return across(&Backend::_allgather_base, output, input, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return across(&Backend::allgather_into_tensor_coalesced, outputs, inputs, options);
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return across(&Backend::reduce_scatter, outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return across(&Backend::_reduce_scatter_base, output, input, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return across(&Backend::reduce_scatter_tensor_coalesced, outputs, inputs, options);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return across(&Backend::gather, outputs, inputs, options);
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return across(&Backend::scatter, outputs, inputs, options);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return across(&Backend::alltoall_base, output, input, output_sizes, input_sizes, options);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return across(&Backend::alltoall, outputs, inputs, options);
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    Tensors host = on_host(tensors, /*writes=*/false);
    return c10::make_intrusive<BridgedWork>(gloo_->send(host, peer, tag), tensors);
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return in_place(&Backend::recv, tensors, peer, tag);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return in_place(&Backend::recvAnysource, tensors, tag);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override { return gloo_->barrier(options); }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all) override {
    gloo_->monitoredBarrier(options, wait_all);
  }

 private:
  template <typename Method, typename... Rest>
  WorkPtr in_place(Method method, const Tensors& tensors, Rest&... rest) {
    Tensors host = on_host(tensors, /*writes=*/true);
    return c10::make_intrusive<BridgedWork>((gloo_.get()->*method)(host, rest...), tensors);
  }

  template <typename Method, typename Out, typename In, typename... Rest>
  WorkPtr across(Method method, const Out& outputs, const In& inputs, Rest&... rest) {
    Out host_outputs = on_host(outputs, /*writes=*/true);
    In host_inputs = on_host(inputs, /*writes=*/false);
    return c10::make_intrusive<BridgedWork>(
        (gloo_.get()->*method)(host_outputs, host_inputs, rest...), flattened(outputs));
  }

  c10::intrusive_ptr<Backend> gloo_;
};

class HostTimer final : public c10d::Timer {
 public:
  std::optional<std::int64_t> measureDifference(Event start, Event end) override {
    const std::int64_t elapsed = getTimeRef(end) - getTimeRef(start);
    return elapsed < 0 ? std::nullopt : std::optional(elapsed);
  }
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> bridge_gloo(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<GlooBridge>(std::move(gloo));
}

void install_ddp_timer() {
  c10d::TimerRegistry()->Register(
      c10::kCUDA,
      [](c10::Device /*device*/) { return std::unique_ptr<c10d::Timer>(new HostTimer); },
      c10::REGISTRY_PREFERRED);
}

}  // namespace manyrank::pytorch
