#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/call_log.h"
#include "distributed/communicators.h"
#include "distributed/work.h"

namespace manyrank::pytorch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The c10d backend named "nccl". It mirrors one of PyTorch's own: its streams, its communicators,
// how it keeps tensors alive, its argument checks and its exceptions.
//
// Newer releases have renamed some collectives, but forward the new names to the ones here.
// nccl_backend.cpp has the life of a group, and nccl_collectives.cpp its calls.
class NcclBackend final : public c10d::Backend {
 public:
  struct Settings {
    NcclKind kind{};
    bool connects_lazily = false;  // nccl2's option lazy_init
  };

  // The timeout in `options` is none if it is zero.
  NcclBackend(GroupIdentity identity, c10::intrusive_ptr<Options> options, Settings settings);
  NcclBackend(GroupIdentity identity, c10::intrusive_ptr<Options> options)
      : NcclBackend(std::move(identity), std::move(options), {NcclKind::classic, false}) {}

  const std::string getBackendName() const override { return backend_name(settings_.kind); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  // The options that have no effect here, encoded by Python. A split group inherits them.
  std::string& other_options() { return other_options_; }
  bool supportsSplitting() const override { return !settings_.connects_lazily || has_called_; }
  bool supportsCoalescing() const override { return true; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  // Older releases do not declare it.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  void addEphemeralTimeout(const std::chrono::milliseconds& time) { extensions_.add(time); }
  void set_nan_check(bool is_on) { checks_for_nan_ = is_on; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return log_.collectives(); }
  c10d::ErrorType getError() override;

  void eagerConnectSingleDevice(at::Device device) override;
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;
  [[nodiscard]] int split_count() const { return splits_; }
  [[nodiscard]] bool is_connected() { return communicators_.first_device().has_value(); }
  void waitForPendingWorks() override { communicators_.wait_for_all(); }
  void shutdown() override { communicators_.close(/*abort=*/false); }
  void abort() override { communicators_.close(/*abort=*/true); }

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override {
    return gather_flat(output, input, options);
  }
#endif
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 private:
  using Works = std::vector<c10::intrusive_ptr<NcclWork>>;

  // One call of the c10d API, ready to be queued.
  struct Launch {
    MethodCall given;
    at::Device device;
    std::chrono::milliseconds timeout;  // the call's own, or else kUnsetTimeout
    std::vector<fakecomm::Call> calls;
    Tensors results;
    Tensors kept;
    std::function<void()> beforehand;  // ops that precede the calls on their stream
    std::function<void()> afterwards;
  };

  // Checks what depends on the backend's kind. The results are the outputs, and the inputs are
  // kept.
  [[nodiscard]] Launch prepare(MethodCall given, at::Device device,
                               std::chrono::milliseconds timeout = c10d::kUnsetTimeout) const;
  template <typename CallOptions>
  [[nodiscard]] Launch prepare(Method method, const Tensors& inputs, const Tensors& outputs,
                               const CallOptions& options, std::int64_t root = -1) const {
    const bool by_output = inputs.empty() || method == Method::reduce_scatter;
    return prepare({method, inputs, outputs, options.asyncOp, static_cast<int>(root)},
                   (by_output ? outputs : inputs).front().device(), options.timeout);
  }
  // Null where PyTorch's backend gives no handle.
  WorkPtr launch(Launch launch);
  c10::intrusive_ptr<NcclWork> queue(Launch launch);
  void describe(Launch& launch, sim::SiteId site);
  [[nodiscard]] std::chrono::milliseconds timeout_for(const Launch& launch);
  WorkPtr allgather_uneven(const Tensors& list, const at::Tensor& input,
                           const c10d::AllgatherOptions& options);
  WorkPtr allgather_flat(Method method, const Tensors& outputs, const Tensors& inputs,
                         const c10d::AllgatherOptions& options);
  WorkPtr reduce_scatter_flat(Method method, const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceScatterOptions& options);
  WorkPtr reduce_scatter_uneven(const at::Tensor& output, const Tensors& list,
                                const c10d::ReduceScatterOptions& options);
  WorkPtr gather_flat(const at::Tensor& output, const at::Tensor& input,
                      const c10d::GatherOptions& options);
  WorkPtr point_to_point(fakecomm::Op op, const Tensors& tensors, int peer, int tag);
  ChannelPtr channel_for(Launch& launch, sim::SiteId site, std::chrono::milliseconds timeout);
  void require_usable(at::Device device);
  [[nodiscard]] at::Device guess_device();
  void require_root(std::int64_t root, const char* call) const;

  c10::intrusive_ptr<Options> options_;
  Settings settings_;
  std::string other_options_;
  Communicators communicators_;
  CallLog log_;
  EphemeralTimeouts extensions_;
  bool eager_ = false;
  bool blocking_wait_ = false;
  std::atomic<bool> checks_for_nan_ = false;
  std::atomic<bool> has_called_ = false;
  int splits_ = 0;
  std::optional<Works> coalesced_;
  bool coalesced_is_asynchronous_ = false;  // as the last of its calls is
};

// "the group of ranks 0, 4", for findings.
std::string group_title(const std::vector<int>& members);

}  // namespace manyrank::pytorch
