#include "distributed/call_log.h"

namespace manyrank::pytorch {
namespace {

using Operands = std::vector<FlightRecorder::Operand>;

// NCCL is given a complex tensor's real view.
Operands operands_of(c10::ArrayRef<at::Tensor> tensors) {
  Operands operands;
  for (const at::Tensor& tensor : tensors) {
    operands.push_back({c10::DimVector(tensor.sizes()), toRealValueType(tensor.scalar_type())});
    if (tensor.is_complex()) operands.back().sizes.push_back(2);
  }
  return operands;
}

// The classic backend passes a list of equal sizes through one tensor.
void stack_operands(Operands& list) {
  c10::DimVector& sizes = list.front().sizes;
  sizes.insert(sizes.begin(), std::ssize(list));
  list.resize(1);
}

std::int64_t elements_of(const std::vector<at::Tensor>& tensors) {
  std::int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += tensor.numel() * (tensor.is_complex() ? 2 : 1);
  return sum;
}

}  // namespace

CallLog::CallLog(GroupLabel group) : recorder_(FlightRecorder::of_this_rank()) {
  group.id = recorder_.new_group_id();
  group_ = std::make_shared<GroupLabel>(std::move(group));
}

void CallLog::name_group(const std::string& name, const std::string& description) {
  const std::lock_guard lock(mutex_);
  if (group_->name == name && group_->description == description) return;
  auto renamed = std::make_shared<GroupLabel>(*group_);
  renamed->name = name;
  renamed->description = description;
  group_ = std::move(renamed);
}

CallLabel CallLog::add(const MethodCall& call, const Queued& queued) {
  std::unique_lock lock(mutex_);
  const bool is_part = coalescing_ && call.method != Method::coalesced;
  FlightRecorder::Entry entry = count(call.method);
  lock.unlock();

  const NcclKind kind = entry.group->kind;
  CallLabel label{entry.group,
                  call.method,
                  entry.is_p2p && !is_nccl2(kind) ? entry.sends_and_receives : entry.collectives,
                  entry.is_p2p,
                  elements_of(call.inputs),
                  elements_of(call.outputs)};
  const bool is_recorded = kind != NcclKind::bare && *names_of(call.method, kind).recorded != 0;
  if (recorder_.is_on() && is_recorded && !queued.is_captured) {
    entry.timeout = queued.timeout;
    if (!is_part) entry.progress = queued.progress;
    record(std::move(entry), call);
  }
  return label;
}

FlightRecorder::Entry CallLog::count(Method method) {
  bool is_pair = is_p2p(method);
  if (method == Method::coalesced) {
    is_pair = std::exchange(coalescing_, std::nullopt).value_or(Coalescing()).has_p2p;
  } else {
    ++operations_;
    const bool is_counted =
        coalescing_ &&
        std::exchange(is_pair ? coalescing_->has_p2p : coalescing_->has_collective, true);
    if (!is_counted) ++(is_pair ? sends_and_receives_ : collectives_);
  }
  return {group_, "", collectives_, sends_and_receives_, operations_, is_pair};
}

void CallLog::record(FlightRecorder::Entry entry, const MethodCall& call) {
  const GroupLabel& group = *entry.group;
  entry.name = c10::str(backend_name(group.kind), ":",
                        with_peers(names_of(call.method, group.kind).recorded, call, group.rank));
  entry.inputs = operands_of(call.inputs);
  entry.outputs = operands_of(call.outputs);
  if (is_nccl2(group.kind)) return recorder_.add(std::move(entry));

  if (call.method == Method::all_gather) stack_operands(entry.outputs);
  if (call.method == Method::reduce_scatter) stack_operands(entry.inputs);
  if (call.method == Method::barrier) entry.inputs = entry.outputs = {{{1}, at::kFloat}};
  const bool gathers = call.method == Method::all_gather_uneven;
  if (gathers || call.method == Method::reduce_scatter_uneven) {
    FlightRecorder::Entry part = entry;
    part.name = gathers ? "nccl:_broadcast_oop" : "nccl:_reduce_oop";
    part.progress = nullptr;
    for (const FlightRecorder::Operand& block : gathers ? entry.outputs : entry.inputs) {
      part.inputs = part.outputs = {block};
      recorder_.add(part);
    }
    entry.inputs = entry.outputs = {};
  }
  recorder_.add(std::move(entry));
}

void CallLog::begin_coalescing() {
  const std::lock_guard lock(mutex_);
  if (!coalescing_ && !is_nccl2(group_->kind)) coalescing_.emplace();
}

void CallLog::end_coalescing() {
  const std::lock_guard lock(mutex_);
  coalescing_.reset();
}

std::uint64_t CallLog::collectives() {
  const std::lock_guard lock(mutex_);
  return collectives_;
}

std::string with_peers(const char* name, const MethodCall& call, int rank) {
  if (!is_p2p(call.method)) return name;
  return c10::str(name, " ", rank, call.method == Method::send ? "->" : "<-", call.peer);
}

}  // namespace manyrank::pytorch
