#include "distributed/methods.h"

#include <array>

namespace manyrank::pytorch {
namespace {

struct MethodRow {
  c10d::OpType type;
  const char* event;  // the classic backend's flight recorder has the same name
  const char* param_comms;
  MethodNames nccl2;
};

// In the order of Method.
const MethodRow& row_of(Method method) {
  using enum c10d::OpType;
  constexpr const char* kGathers = "allGatherSingleImpl";
  constexpr const char* kScatters = "reduceScatterSingleImpl";
  static constexpr std::array<MethodRow, static_cast<std::size_t>(Method::coalesced) + 1> kRows{{
      {BROADCAST, "broadcast", "broadcast", {"broadcast", "broadcast", "broadcast"}},
      {ALLREDUCE, "all_reduce", "allreduce", {"all_reduce", "all_reduce", "all_reduce"}},
      {COALESCED,
       "allreduce_coalesced",
       "allreduce_coalesced",
       {"all_reduce", "all_reduce", "allreduce_coalesced"}},
      {REDUCE, "reduce", "reduce", {"reduce", "reduce", "reduce"}},
      {ALLGATHER, "all_gather", "all_gather", {"all_gather", "all_gather", "all_gather"}},
      {ALLGATHER, "ALLGATHER_coalesced", "all_gather", {"all_gather", "all_gather", "all_gather"}},
      {_ALLGATHER_BASE,
       "_all_gather_base",
       "_allgather_base",
       {"_all_gather_base", kGathers, "_all_gather_base"}},
      {COALESCED,
       "all_gather_into_tensor_coalesced",
       "allgather_into_tensor_coalesced",
       {"_all_gather_base", kGathers, "all_gather_into_tensor_coalesced"}},
      {REDUCE_SCATTER,
       "reduce_scatter",
       "reduce_scatter",
       {"reduce_scatter", "reduce_scatter", "reduce_scatter"}},
      {REDUCE_SCATTER,
       "REDUCE_SCATTER_coalesced",
       "reduce_scatter",
       {"reduce_scatter", "reduce_scatter", "reduce_scatter"}},
      {_REDUCE_SCATTER_BASE,
       "_reduce_scatter_base",
       "_reduce_scatter_base",
       {"_reduce_scatter_base", kScatters, "_reduce_scatter_base"}},
      {COALESCED,
       "reduce_scatter_tensor_coalesced",
       "reduce_scatter_tensor_coalesced",
       {"_reduce_scatter_base", kScatters, "reduce_scatter_tensor_coalesced"}},
      {GATHER, "gather", "gather", {"gather", "gather", "gather"}},
      {SCATTER, "scatter", "scatter", {"scatter", "scatter", "scatter"}},
      {ALLTOALL_BASE,
       "all_to_all",
       "all_to_allv",
       {"all_to_all", "allToAllSingleImpl", "all_to_all_single"}},
      {ALLTOALL, "all_to_all", "all_to_all", {"all_to_all", "all_to_all", "all_to_all"}},
      {BARRIER, "all_reduce_barrier", "barrier", {"barrier", "barrier", "barrier"}},
      {SEND, "send", "send", {"send", "send", "send"}},
      {RECV, "recv", "recv", {"recv", "recv", "recv"}},
      {COALESCED, "coalesced", "", {"batch_op_issue", "", ""}},
  }};
  return kRows.at(static_cast<std::size_t>(method));
}

}  // namespace

const char* backend_name(NcclKind kind) {
  if (!is_nccl2(kind)) return "nccl";
  return kind == NcclKind::nccl2 ? "nccl2" : "nccl-lazy";
}

MethodNames names_of(Method method, NcclKind kind) {
  const MethodRow& row = row_of(method);
  return is_nccl2(kind) ? row.nccl2 : MethodNames{row.event, row.param_comms, row.event};
}

c10d::OpType op_type_of(Method method) { return row_of(method).type; }

}  // namespace manyrank::pytorch
