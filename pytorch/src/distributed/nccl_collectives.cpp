#include <ATen/ops/view_as_real.h>

#include <algorithm>

#include "device/runtime.h"
#include "distributed/layouts.h"
#include "distributed/nccl_backend.h"

namespace manyrank::pytorch {
namespace {

using fakecomm::Call;
using fakecomm::Op;

Call in_place(Call call, const at::Tensor& tensor) {
  return with_tensors(std::move(call), tensor, tensor);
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
  require_cuda_and_dense(input);
  require_cuda_and_dense(output);
  require_same_type(output, input);
}

// A complex tensor is checked as its real view, which has one more dimension.
const at::Tensor& only_contiguous_tensor(const Tensors& tensors) {
  const at::Tensor& tensor = only_tensor(tensors);
  require_contiguous(tensor.is_complex() ? at::view_as_real(tensor) : tensor);
  return tensor;
}

void require_one_per_rank(const Tensors& list, int ranks, const char* what) {
  TORCH_CHECK_VALUE(std::ssize(list) == ranks, "Incorrect ", what, " list size ", list.size(),
                    ". It should be ", ranks, ", same as size of the process group.");
}

// ProcessGroupNCCL passes a list of equal sizes through one contiguous tensor, so its items may
// have any strides and may overlap the other side. Here an item is used where it lies, if that is
// no different.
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

// The root of gather or scatter moves its own block with copy_, which takes any strides. Here the
// call moves it, if that is no different.
bool copies_as_raw_memory(const at::Tensor& tensor, const Tensors& list, int rank) {
  return have_one_layout(tensor, list[rank]) && !overlaps_other_ranks(tensor, list, rank) &&
         (!overlap(tensor, list[rank]) || tensor.data_ptr() == list[rank].data_ptr());
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.data_ptr() == b.data_ptr() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

// Copies each source to its target, unless it is there already.
std::function<void()> copying(Tensors targets, Tensors sources) {
  return [targets = std::move(targets), sources = std::move(sources)] {
    for (std::size_t i = 0; i < targets.size(); ++i) {
      if (!is_same_view(targets[i], sources[i])) targets[i].copy_(sources[i], true);
    }
  };
}

}  // namespace

void NcclBackend::require_root(std::int64_t root, const char* call) const {
  TORCH_CHECK_VALUE(root >= 0 && root < size_, "ProcessGroupNCCL::", call,
                    ": invalid root rank: ", root);
}

WorkPtr NcclBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only_contiguous_tensor(tensors);
  require_root(options.rootRank, "broadcast");
  Launch all = prepare(Method::broadcast, tensors, tensors, options, options.rootRank);
  all.calls = {in_place(call_for(Op::broadcast, tensor, options.rootRank), tensor)};
  all.kept = {};
  return launch(std::move(all));
}

WorkPtr NcclBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only_contiguous_tensor(tensors);
  Launch all = prepare(Method::all_reduce, tensors, tensors, options);
  all.calls = {in_place(reduction_for(Op::all_reduce, tensor, options.reduceOp), tensor)};
  all.kept = {factor_tensor(options.reduceOp)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  require_pairs(tensors, tensors);
  Launch all = prepare(Method::all_reduce_coalesced, tensors, tensors, options);
  for (const at::Tensor& tensor : tensors) {
    require_cuda_and_dense(tensor);
    TORCH_CHECK_TYPE(is_nccl2(settings_.kind) || tensor.dtype() == tensors.front().dtype(),
                     "Tensors must have identical type");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "Tensors must be non-overlapping and dense");
    TORCH_CHECK_VALUE(tensor.device() == tensors.front().device(),
                      "Expected list of tensors on the same device");
    all.calls.push_back(in_place(reduction_for(Op::all_reduce, tensor, options.reduceOp), tensor));
  }
  all.kept = {factor_tensor(options.reduceOp)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only_contiguous_tensor(tensors);
  require_root(options.rootRank, "reduce");
  Launch all = prepare(Method::reduce, tensors, tensors, options, options.rootRank);
  all.calls = {
      in_place(reduction_for(Op::reduce, tensor, options.reduceOp, options.rootRank), tensor)};
  all.kept = {factor_tensor(options.reduceOp)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only_tensor(inputs);
  require_contiguous(input);
  const Tensors& list = outputs.at(0);
  require_one_per_rank(list, size_, "output");
  // ProcessGroupNCCL does not check this, and would give NCCL a buffer on the CPU.
  std::ranges::for_each(list, &require_cuda_and_dense);
  TORCH_CHECK_VALUE(list[rank_].numel() == input.numel(), "all_gather: the input has ",
                    input.numel(), " elements, but this rank's output has ", list[rank_].numel());
  if (!all_same_size(list)) return allgather_uneven(list, input, options);

  Launch all = prepare(Method::all_gather, inputs, list, options);
  const at::Tensor source = input.contiguous();
  Tensors landing = list;
  for (int rank = 0; rank < size_; ++rank) {
    if (!usable_in_place(list[rank], source, rank == rank_)) {
      landing[rank] = source.new_empty(list[rank].sizes());
    }
  }
  all.calls = {with_tensors(call_for(Op::all_gather, source), source, landing, size_)};
  all.kept = joined(landing, {source});
  all.afterwards = copying(list, landing);
  return launch(std::move(all));
}

// A broadcast from each rank, straight into the outputs.
WorkPtr NcclBackend::allgather_uneven(const Tensors& list, const at::Tensor& input,
                                      const c10d::AllgatherOptions& options) {
  Launch all = prepare(Method::all_gather_uneven, {input}, list, options);
  for (int root = 0; root < size_; ++root) {
    require_flat_pair(list[root], input);
    const Call call = labelled(call_for(Op::broadcast, list[root], root), "uneven all_gather");
    all.calls.push_back(with_tensors(call, input, list[root]));
  }
  return launch(std::move(all));
}

WorkPtr NcclBackend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_nccl2(settings_.kind),
                              "ProcessGroupNCCL does not support allgather_coalesced");
  TORCH_CHECK(!inputs.empty() && outputs.size() == inputs.size(),
              "Input and output tensor lists must have the same nonzero size");
  WorkPtr last;  // it follows the others on their stream
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    std::vector<Tensors> lists{outputs[i]};
    Tensors input{inputs[i]};
    last = allgather(lists, input, options);
  }
  return last;
}

WorkPtr NcclBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  require_contiguous(input);
  require_contiguous(output);
  return allgather_flat(Method::all_gather_flat, {output}, {input}, options);
}

WorkPtr NcclBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  return allgather_flat(Method::all_gather_coalesced, outputs, inputs, options);
}

WorkPtr NcclBackend::allgather_flat(Method method, const Tensors& outputs, const Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  require_pairs(outputs, inputs);
  Launch all = prepare(method, inputs, outputs, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_flat_pair(outputs[i], inputs[i]);
    TORCH_CHECK_VALUE(outputs[i].numel() == inputs[i].numel() * size_,
                      "output tensor size must be equal to world_size times input tensor size");
    all.calls.push_back(
        with_tensors(call_for(Op::all_gather, inputs[i]), inputs[i], outputs[i], size_));
  }
  return launch(std::move(all));
}

WorkPtr NcclBackend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only_tensor(outputs);
  require_contiguous(output);
  const Tensors& list = inputs.at(0);
  require_one_per_rank(list, size_, "input");
  std::ranges::for_each(list, &require_cuda_and_dense);  // as in allgather()
  TORCH_CHECK_VALUE(list[rank_].numel() == output.numel(), "reduce_scatter: the output has ",
                    output.numel(), " elements, but this rank's input has ", list[rank_].numel());
  if (!all_same_size(list)) return reduce_scatter_uneven(output, list, options);

  Launch all = prepare(Method::reduce_scatter, list, outputs, options);
  const Call call = reduction_for(Op::reduce_scatter, output, options.reduceOp);
  // nccl2 reduces each input as it lies, straight into the output.
  if (is_nccl2(settings_.kind) && !output.is_contiguous()) {
    return reduce_scatter_uneven(output, list, options);
  }
  if (!output.is_contiguous()) {
    report_tensor(call, "the output", output,
                  "the result of reduce_scatter never reaches its output",
                  "With a list of inputs, PyTorch writes to a contiguous copy of the output: pass "
                  "a contiguous one.");
  }
  Tensors sources = list;
  for (int rank = 0; rank < size_; ++rank) {
    if (!usable_in_place(list[rank], output, rank == rank_)) {
      sources[rank] = output.new_empty(list[rank].sizes());
    }
  }
  all.calls = {with_tensors(call, sources, output, size_)};
  all.kept = joined(joined(list, sources), {factor_tensor(options.reduceOp)});
  all.beforehand = copying(sources, list);
  return launch(std::move(all));
}

// A reduce to each rank, straight from the inputs.
WorkPtr NcclBackend::reduce_scatter_uneven(const at::Tensor& output, const Tensors& list,
                                           const c10d::ReduceScatterOptions& options) {
  Launch all = prepare(Method::reduce_scatter_uneven, list, {output}, options);
  for (int root = 0; root < size_; ++root) {
    require_flat_pair(output, list[root]);
    const Call call = labelled(reduction_for(Op::reduce, list[root], options.reduceOp, root),
                               "uneven reduce_scatter");
    all.calls.push_back(with_tensors(call, list[root], output));
  }
  all.kept.push_back(factor_tensor(options.reduceOp));
  return launch(std::move(all));
}

WorkPtr NcclBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_flat(Method::reduce_scatter_flat, {output}, {input}, options);
}

WorkPtr NcclBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_flat(Method::reduce_scatter_coalesced, outputs, inputs, options);
}

WorkPtr NcclBackend::reduce_scatter_flat(Method method, const Tensors& outputs,
                                         const Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  require_pairs(outputs, inputs);
  Launch all = prepare(method, inputs, outputs, options);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_flat_pair(outputs[i], inputs[i]);
    TORCH_CHECK_VALUE(inputs[i].numel() == outputs[i].numel() * size_,
                      "input tensor must be the same size as output size times world size");
    all.calls.push_back(
        with_tensors(reduction_for(Op::reduce_scatter, outputs[i], options.reduceOp), inputs[i],
                     outputs[i], size_));
  }
  all.kept.push_back(factor_tensor(options.reduceOp));
  return launch(std::move(all));
}

WorkPtr NcclBackend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const at::Tensor& input = only_tensor(inputs);
  require_contiguous(input);
  require_root(options.rootRank, "gather");
  const Tensors list = root_list(outputs, input, rank_ == options.rootRank, size_, "output");
  Launch all = prepare(Method::gather, inputs, list, options, options.rootRank);
  at::Tensor source = input;
  Tensors targets = list;
  if (!list.empty() && !copies_as_raw_memory(input, list, rank_)) {
    all.beforehand = copying({list[rank_]}, {input});
    source = targets[rank_] = input.new_empty(input.sizes());  // in place, so the call skips it
  }
  all.calls = {with_tensors(call_for(Op::gather, input, options.rootRank), source, targets, size_)};
  all.kept = {input, source};
  return launch(std::move(all));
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
  Launch all = prepare(Method::gather, {input}, results, options, options.rootRank);
  all.calls = {with_tensors(call_for(Op::gather, input, options.rootRank), input, results, size_)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ScatterOptions& options) {
  const at::Tensor& output = only_tensor(outputs);
  require_cuda_and_dense(output);
  require_root(options.rootRank, "scatter");
  const Tensors list = root_list(inputs, output, rank_ == options.rootRank, size_, "input");
  Launch all = prepare(Method::scatter, list, outputs, options, options.rootRank);
  const Call call = call_for(Op::scatter, output, options.rootRank);
  Tensors sources = list;
  at::Tensor target = output;
  if (!list.empty() && !copies_as_raw_memory(output, list, rank_)) {
    if (overlaps_other_ranks(output, list, rank_) && !is_same_view(output, list[rank_])) {
      report_tensor(call, "the output", output,
                    "the root of scatter overwrites what it has yet to send",
                    "Use a separate output. In place, only the rank's own block may be shared.");
    }
    all.beforehand = copying({output}, {list[rank_]});
    target = sources[rank_] = output.new_empty(output.sizes());  // in place, so the call skips it
  }
  all.calls = {with_tensors(call, sources, target, size_)};
  all.kept = joined(list, {target});
  return launch(std::move(all));
}

WorkPtr NcclBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_sizes,
                                   std::vector<std::int64_t>& input_sizes,
                                   const c10d::AllToAllOptions& options) {
  require_contiguous(output);
  require_contiguous(input);
  require_same_type(output, input);
  Launch all = prepare(Method::all_to_all_flat, {input}, {output}, options);
  all.given.input_splits = input_sizes;
  all.given.output_splits = output_sizes;
  // In every memory format the first dimension is the slowest, so its blocks share one layout.
  Call call = with_tensors(call_for(Op::all_to_all, input), input, output);
  call.in = split_buffer(input, input_sizes, size_);
  call.out = split_buffer(output, output_sizes, size_);
  all.calls = {std::move(call)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  require_one_per_rank(outputs, size_, "output");
  require_one_per_rank(inputs, size_, "input");
  for (const at::Tensor& tensor : joined(outputs, inputs)) {
    require_contiguous(tensor);
    require_same_type(tensor, inputs.front());
  }
  Launch all = prepare(Method::all_to_all, inputs, outputs, options);
  for (const at::Tensor& input : inputs) all.given.input_splits.push_back(input.numel());
  for (const at::Tensor& output : outputs) all.given.output_splits.push_back(output.numel());
  all.calls = {with_tensors(call_for(Op::all_to_all, inputs.front()), inputs, outputs, size_)};
  return launch(std::move(all));
}

WorkPtr NcclBackend::barrier(const c10d::BarrierOptions& options) {
  at::Device device = guess_device();
  const bool has_device = is_nccl2(settings_.kind) && (getBoundDeviceId() || is_connected());
  if (!options.device_ids.empty() && !has_device) {
    device.set_index(resolve_device(static_cast<c10::DeviceIndex>(options.device_ids.front())));
  }
  Launch all = prepare({Method::barrier, {}, {}, options.asyncOp}, device, options.timeout);
  all.calls = {Call{.op = Op::barrier}};
  WorkPtr work = launch(std::move(all));
  if (work && !options.asyncOp) work->wait();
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
  require_cuda_and_dense(tensor);
  const bool sends = op == Op::send;
  Launch all =
      prepare({sends ? Method::send : Method::recv, tensors, tensors, true, peer}, tensor.device());
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                    "Tensors for P2P must be non-overlapping and dense");
  Call call = with_tensors(call_for(op, tensor, peer), sends ? tensors : Tensors(),
                           sends ? Tensors() : tensors);
  call.tag = tag;
  all.calls = {std::move(call)};
  all.kept = {};
  return launch(std::move(all));
}

}  // namespace manyrank::pytorch
