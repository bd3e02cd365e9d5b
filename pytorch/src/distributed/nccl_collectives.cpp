#include <algorithm>

#include "device/runtime.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

using c10d::OpType;
using fakecomm::Call;
using fakecomm::Op;

Call with(Call call, std::vector<fakecomm::Buffer> in, std::vector<fakecomm::Buffer> out) {
  call.in = std::move(in);
  call.out = std::move(out);
  return call;
}

Call in_place(Call call, const at::Tensor& tensor) {
  return with(std::move(call), {buffer_of(tensor)}, {buffer_of(tensor)});
}

Call labelled(Call call, const char* label) {
  call.label = label;
  return call;
}

Tensors joined(Tensors some, const Tensors& more) {
  some.insert(some.end(), more.begin(), more.end());
  return some;
}

bool all_same_size(const Tensors& tensors) {
  return std::ranges::all_of(
      tensors, [&](const at::Tensor& tensor) { return tensor.is_same_size(tensors.front()); });
}

void require_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(!inputs.empty(), "Tensor list must be nonempty");
  TORCH_CHECK_VALUE(inputs.size() == outputs.size(), "There must be one output for each input");
}

void require_flat_pair(const at::Tensor& output, const at::Tensor& input) {
  require_contiguous(input);
  require_contiguous(output);
  require_same_type(output, input);
}

void require_one_per_rank(const Tensors& list, int ranks, const char* what) {
  TORCH_CHECK_VALUE(std::ssize(list) == ranks, "Incorrect ", what, " list size ", list.size(),
                    ". It should be ", ranks, ", same as size of the process group.");
}

// ProcessGroupNCCL passes a list through one flat tensor, so its items may have any strides and
// may overlap the other side. Here an item is used where it lies, if that is no different.
bool usable_in_place(const at::Tensor& item, const at::Tensor& other, bool is_own) {
  return item.device() == other.device() && item.dtype() == other.dtype() && item.is_contiguous() &&
         (!overlap(item, other) || (is_own && item.data_ptr() == other.data_ptr()));
}

// The root's list for gather or scatter; other ranks have none.
Tensors root_list(const std::vector<Tensors>& lists, const at::Tensor& like, bool is_root,
                  int ranks, const char* what) {
  if (!is_root) {
    TORCH_CHECK_VALUE(lists.empty() || lists.front().empty(), "ProcessGroupNCCL requires empty ",
                      what, " on non-root");
    return {};
  }
  TORCH_CHECK_VALUE(lists.size() == 1, "ProcessGroupNCCL requires a single-element ", what,
                    " list containing a list with ", ranks, " tensors.");
  require_one_per_rank(lists.front(), ranks, what);
  for (const at::Tensor& item : lists.front()) {
    require_contiguous(item);
    require_same_type(item, like);
    TORCH_CHECK_VALUE(item.is_same_size(like), "invalid tensor size (expected ", like.sizes(),
                      ", got ", item.sizes(), ")");
  }
  return lists.front();
}

bool overlaps_other_ranks(const at::Tensor& tensor, const Tensors& list, int rank) {
  for (int index = 0; index < std::ssize(list); ++index) {
    if (index != rank && overlap(tensor, list[index])) return true;
  }
  return false;
}

}  // namespace

void NcclBackend::require_root(std::int64_t root, const char* call) const {
  TORCH_CHECK_VALUE(root >= 0 && root < size_, "ProcessGroupNCCL::", call,
                    ": invalid root rank: ", root);
}

WorkPtr NcclBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only_tensor(tensors);
  require_contiguous(tensor);
  require_root(options.rootRank, "broadcast");
  const Call call = in_place(call_for(Op::broadcast, tensor, options.rootRank), tensor);
  return launch({OpType::BROADCAST, tensor.device(), options.asyncOp, {call}, tensors});
}

WorkPtr NcclBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only_tensor(tensors);
  require_contiguous(tensor);
  const Call call = in_place(reduction_for(Op::all_reduce, tensor, options.reduceOp), tensor);
  return launch({OpType::ALLREDUCE,
                 tensor.device(),
                 options.asyncOp,
                 {call},
                 tensors,
                 {factor_tensor(options.reduceOp)}});
}

WorkPtr NcclBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  require_pairs(tensors, tensors);
  std::vector<Call> calls;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.is_cuda() && tensor.layout() == at::kStrided,
                      "Tensors must be CUDA and dense");
    TORCH_CHECK_TYPE(tensor.dtype() == tensors.front().dtype(), "Tensors must have identical type");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "Tensors must be non-overlapping and dense");
    TORCH_CHECK_VALUE(tensor.device() == tensors.front().device(),
                      "Expected list of tensors on the same device");
    calls.push_back(in_place(reduction_for(Op::all_reduce, tensor, options.reduceOp), tensor));
  }
  return launch({OpType::COALESCED,
                 tensors.front().device(),
                 options.asyncOp,
                 std::move(calls),
                 tensors,
                 {factor_tensor(options.reduceOp)}});
}

WorkPtr NcclBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only_tensor(tensors);
  require_contiguous(tensor);
  require_root(options.rootRank, "reduce");
  const Call call =
      in_place(reduction_for(Op::reduce, tensor, options.reduceOp, options.rootRank), tensor);
  return launch({OpType::REDUCE,
                 tensor.device(),
                 options.asyncOp,
                 {call},
                 tensors,
                 {factor_tensor(options.reduceOp)}});
}

WorkPtr NcclBackend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only_tensor(inputs);
  require_contiguous(input);
  const Tensors& list = outputs.at(0);
  require_one_per_rank(list, size_, "output");
  TORCH_CHECK_VALUE(list[rank_].numel() == input.numel(), "all_gather: the input has ",
                    input.numel(), " elements, but this rank's output has ", list[rank_].numel());

  Tensors landing = list;
  for (int rank = 0; rank < size_; ++rank) {
    if (!usable_in_place(list[rank], input, rank == rank_)) {
      landing[rank] = input.new_empty(list[rank].sizes());
    }
  }
  Launch all{OpType::ALLGATHER, input.device(), options.asyncOp, {}, list, joined(landing, inputs)};
  if (all_same_size(list)) {
    all.calls = {with(call_for(Op::all_gather, input), {buffer_of(input)}, buffers_of(landing))};
  } else {
    for (int root = 0; root < size_; ++root) {
      all.calls.push_back(labelled(with(call_for(Op::broadcast, landing[root], root),
                                        {buffer_of(input)}, {buffer_of(landing[root])}),
                                   "uneven all_gather"));
    }
  }
  all.afterwards = [list, landing] {
    for (std::size_t rank = 0; rank < list.size(); ++rank) {
      if (!landing[rank].is_same(list[rank])) list[rank].copy_(landing[rank], true);
    }
  };
  return launch(std::move(all));
}

WorkPtr NcclBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr NcclBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  require_pairs(outputs, inputs);
  std::vector<Call> calls;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_flat_pair(outputs[i], inputs[i]);
    TORCH_CHECK_VALUE(outputs[i].numel() == inputs[i].numel() * size_,
                      "output tensor size must be equal to world_size times input tensor size");
    calls.push_back(
        with(call_for(Op::all_gather, inputs[i]), {buffer_of(inputs[i])}, {buffer_of(outputs[i])}));
  }
  return launch({OpType::_ALLGATHER_BASE, inputs.front().device(), options.asyncOp,
                 std::move(calls), outputs, inputs});
}

WorkPtr NcclBackend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only_tensor(outputs);
  require_contiguous(output);
  Tensors list = inputs.at(0);
  require_one_per_rank(list, size_, "input");
  TORCH_CHECK_VALUE(list[rank_].numel() == output.numel(), "reduce_scatter: the output has ",
                    output.numel(), " elements, but this rank's input has ", list[rank_].numel());
  for (int rank = 0; rank < size_; ++rank) {
    if (!usable_in_place(list[rank], output, rank == rank_)) {
      list[rank] = output.new_empty(list[rank].sizes()).copy_(list[rank]);
    }
  }

  std::vector<Call> calls;
  if (all_same_size(list)) {
    calls = {with(reduction_for(Op::reduce_scatter, output, options.reduceOp), buffers_of(list),
                  {buffer_of(output)})};
  } else {
    for (int root = 0; root < size_; ++root) {
      calls.push_back(labelled(with(reduction_for(Op::reduce, list[root], options.reduceOp, root),
                                    {buffer_of(list[root])}, {buffer_of(output)}),
                               "uneven reduce_scatter"));
    }
  }
  return launch({OpType::REDUCE_SCATTER, output.device(), options.asyncOp, std::move(calls),
                 outputs, joined(list, {factor_tensor(options.reduceOp)})});
}

WorkPtr NcclBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr NcclBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  require_pairs(outputs, inputs);
  std::vector<Call> calls;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_flat_pair(outputs[i], inputs[i]);
    TORCH_CHECK_VALUE(inputs[i].numel() == outputs[i].numel() * size_,
                      "input tensor must be the same size as output size times world size");
    calls.push_back(with(reduction_for(Op::reduce_scatter, outputs[i], options.reduceOp),
                         {buffer_of(inputs[i])}, {buffer_of(outputs[i])}));
  }
  return launch({OpType::_REDUCE_SCATTER_BASE, inputs.front().device(), options.asyncOp,
                 std::move(calls), outputs, joined(inputs, {factor_tensor(options.reduceOp)})});
}

WorkPtr NcclBackend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  at::Tensor input = only_tensor(inputs);
  require_contiguous(input);
  require_root(options.rootRank, "gather");
  const Tensors list = root_list(outputs, input, rank_ == options.rootRank, size_, "output");
  if (overlaps_other_ranks(input, list, rank_)) input = input.clone();
  const Call call =
      with(call_for(Op::gather, input, options.rootRank), {buffer_of(input)}, buffers_of(list));
  return launch({OpType::GATHER, input.device(), options.asyncOp, {call}, list, {input}});
}

WorkPtr NcclBackend::gather_flat(const at::Tensor& output, const at::Tensor& input,
                                 const c10d::GatherOptions& options) {
  require_contiguous(input);
  require_root(options.rootRank, "gather");
  Tensors results;
  if (rank_ == options.rootRank) {
    require_contiguous(output);
    require_same_type(output, input);
    TORCH_CHECK_VALUE(output.numel() == input.numel() * size_,
                      "output tensor size must be equal to world_size times input tensor size");
    results = {output};
  }
  const Call call =
      with(call_for(Op::gather, input, options.rootRank), {buffer_of(input)}, buffers_of(results));
  return launch({OpType::GATHER, input.device(), options.asyncOp, {call}, results, {input}});
}

WorkPtr NcclBackend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ScatterOptions& options) {
  const at::Tensor& output = only_tensor(outputs);
  require_contiguous(output);
  require_root(options.rootRank, "scatter");
  Tensors list = root_list(inputs, output, rank_ == options.rootRank, size_, "input");
  if (overlaps_other_ranks(output, list, rank_)) {
    for (at::Tensor& item : list) item = item.clone();
  }
  const Call call =
      with(call_for(Op::scatter, output, options.rootRank), buffers_of(list), {buffer_of(output)});
  return launch({OpType::SCATTER, output.device(), options.asyncOp, {call}, outputs, list});
}

WorkPtr NcclBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_sizes,
                                   std::vector<std::int64_t>& input_sizes,
                                   const c10d::AllToAllOptions& options) {
  require_contiguous(output);
  require_contiguous(input);
  require_same_type(output, input);
  const Call call = with(call_for(Op::all_to_all, input), split_buffer(input, input_sizes, size_),
                         split_buffer(output, output_sizes, size_));
  return launch(
      {OpType::ALLTOALL_BASE, input.device(), options.asyncOp, {call}, {output}, {input}});
}

WorkPtr NcclBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  require_one_per_rank(outputs, size_, "output");
  require_one_per_rank(inputs, size_, "input");
  for (const at::Tensor& tensor : joined(outputs, inputs)) {
    require_contiguous(tensor);
    require_same_type(tensor, inputs.front());
  }
  const Call call =
      with(call_for(Op::all_to_all, inputs.front()), buffers_of(inputs), buffers_of(outputs));
  return launch(
      {OpType::ALLTOALL, inputs.front().device(), options.asyncOp, {call}, outputs, inputs});
}

WorkPtr NcclBackend::barrier(const c10d::BarrierOptions& options) {
  at::Device device = guess_device();
  if (!options.device_ids.empty()) {
    device.set_index(resolve_device(static_cast<c10::DeviceIndex>(options.device_ids.front())));
  }
  WorkPtr work = launch({OpType::BARRIER, device, options.asyncOp, {Call{.op = Op::barrier}}});
  if (!options.asyncOp) work->wait();
  return work;
}

WorkPtr NcclBackend::send(Tensors& tensors, int peer, int tag) {
  return point_to_point(Op::send, tensors, peer, tag);
}

WorkPtr NcclBackend::recv(Tensors& tensors, int peer, int tag) {
  return point_to_point(Op::recv, tensors, peer, tag);
}

WorkPtr NcclBackend::recvAnysource(Tensors& /*tensors*/, int /*tag*/) {
  C10_THROW_ERROR(NotImplementedError, "ProcessGroupNCCL does not support recvAnysource");
}

WorkPtr NcclBackend::point_to_point(Op op, const Tensors& tensors, int peer, int tag) {
  const at::Tensor& tensor = only_tensor(tensors);
  TORCH_CHECK_VALUE(peer >= 0 && peer < size_, "invalid peer rank ", peer, " in a group of ",
                    size_);
  return launch({op == Op::send ? OpType::SEND : OpType::RECV,
                 tensor.device(),
                 true,
                 {p2p_call_for(op, tensor, peer, tag)},
                 tensors});
}

}  // namespace manyrank::pytorch
