#include "distributed/profiling.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/view_as_real.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "distributed/call_log.h"

namespace manyrank::pytorch {
namespace {

bool is_profiled(const CallLabel& label) {
  return torch::profiler::impl::profilerEnabled() && label.group->kind != NcclKind::bare;
}

// The distance between the members' ranks, or -1 if it varies.
int stride_of(const std::vector<int>& members) {
  if (members.size() < 2) return 0;
  const int stride = members[1] - members[0];
  for (std::size_t i = 1; i < members.size(); ++i) {
    if (members[i] - members[i - 1] != stride) return -1;
  }
  return stride;
}

void record_param_comms(const MethodCall& call, const CallLabel& label) {
  const GroupLabel& group = *label.group;
  const char* const name = names_of(call.method, group.kind).param_comms;
  if (*name == 0) return;
  const auto sequence = std::make_tuple(static_cast<std::int64_t>(label.sequence), label.is_p2p);
  const auto group_name = std::make_tuple(group.name, group.description);
  const auto& some = call.inputs.empty() ? call.outputs : call.inputs;
  const at::ScalarType type = some.empty() ? at::kByte : toRealValueType(some[0].scalar_type());
  const int rank = call.peer >= 0 ? call.peer : group.rank;
  const int size = static_cast<int>(group.members.size());
  const int stride = stride_of(group.members);
#ifdef RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP
  RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP(sequence, group_name, call.inputs, call.outputs, rank, name,
                                        label.elements_in, label.elements_out, type,
                                        call.input_splits, call.output_splits, group.members[0],
                                        stride, size, call.asynchronous);
#else
  RECORD_PARAM_COMMS_DATA(sequence, group_name, call.inputs, call.outputs, rank, name,
                          label.elements_in, label.elements_out, type, call.input_splits,
                          call.output_splits, group.members[0], stride, size);
#endif
}

// The tensors whose shapes the event shows.
std::vector<at::Tensor> shown_inputs(const MethodCall& call, NcclKind kind) {
  const at::DisableRecordFunctionGuard unobserved;
  std::vector<at::Tensor> inputs = call.inputs;
  for (at::Tensor& input : inputs) {
    if (input.is_complex()) input = at::view_as_real(input);
  }
  if (call.method != Method::reduce_scatter || is_nccl2(kind)) return inputs;
  std::vector<std::int64_t> stacked = inputs.front().sizes().vec();
  stacked.insert(stacked.begin(), std::ssize(inputs));
  return {at::Tensor(at::detail::empty_meta(stacked, inputs.front().scalar_type()))};
}

}  // namespace

WorkEvent profile_call(const MethodCall& call, const CallLabel& label) {
  if (!is_profiled(label)) return {};
  record_param_comms(call, label);
  const GroupLabel& group = *label.group;
  const char* const name = names_of(call.method, group.kind).event;
  return {"nccl:" + (is_nccl2(group.kind) ? name : with_peers(name, call, group.rank)),
          shown_inputs(call, group.kind)};
}

void profile_wait(const CallLabel& label) {
  if (!is_profiled(label)) return;
  const auto sequence = std::make_tuple(static_cast<std::int64_t>(label.sequence), label.is_p2p);
  const auto group_name = std::make_tuple(label.group->name, label.group->description);
  const std::vector<std::int64_t> no_splits;
  RECORD_PARAM_COMMS(sequence, group_name, label.group->rank, "wait", 0, 0, at::kByte, no_splits,
                     no_splits, -1, -1, 1);
}

}  // namespace manyrank::pytorch
