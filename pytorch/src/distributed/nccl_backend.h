#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/communicators.h"
#include "distributed/work.h"

namespace manyrank::pytorch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The c10d backend named "nccl". It mirrors ProcessGroupNCCL: its streams, its communicators, how
// it keeps tensors alive, its argument checks and its exceptions.
//
// Newer releases have renamed some collectives, but forward the new names to the ones here.
// nccl_backend.cpp has the life of a group, and nccl_collectives.cpp its calls.
class NcclBackend final : public c10d::Backend {
 public:
  NcclBackend(GroupIdentity identity, c10::intrusive_ptr<Options> options);

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  // Deadlocks are proved, not timed out.
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  c10d::ErrorType getError() override {
    return communicators_.has_failed() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
  }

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
    c10d::OpType type;
    at::Device device;
    bool asynchronous = true;  // on the communicator's stream, or else on the current one
    std::vector<fakecomm::Call> calls;
    Tensors results;
    Tensors kept;
    std::function<void()> beforehand;  // ops that precede the calls on their stream
    std::function<void()> afterwards;
  };

  WorkPtr launch(Launch launch);
  WorkPtr allgather_uneven(const Tensors& list, const at::Tensor& input, bool asynchronous);
  WorkPtr reduce_scatter_uneven(const at::Tensor& output, const Tensors& list,
                                const c10d::ReduceScatterOptions& options);
  WorkPtr gather_flat(const at::Tensor& output, const at::Tensor& input,
                      const c10d::GatherOptions& options);
  WorkPtr point_to_point(fakecomm::Op op, const Tensors& tensors, int peer, int tag);
  Communicators::Channel channel_for(Launch& launch, sim::SiteId site);
  [[nodiscard]] at::Device guess_device();
  void require_root(std::int64_t root, const char* call) const;

  c10::intrusive_ptr<Options> options_;
  Communicators communicators_;
  bool eager_ = false;
  bool blocking_wait_;
  int splits_ = 0;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::optional<Works> coalesced_;
};

// "the group of ranks 0, 4", for findings.
std::string group_title(const std::vector<int>& members);

}  // namespace manyrank::pytorch
