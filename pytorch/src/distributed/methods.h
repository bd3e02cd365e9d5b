#pragma once

// The calls of c10d's API, and the names that PyTorch's NCCL backends give them.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

namespace manyrank::pytorch {

// Which of PyTorch's backends a group mirrors.
enum class NcclKind : std::uint8_t {
  classic,     // ProcessGroupNCCL up to torch 2.15
  nccl2,       // one communicator, on one device
  nccl2_lazy,  // nccl2 with a communicator for each pair of peers
  bare,        // for a library that calls NCCL itself: it obeys no variable, and records nothing
};

inline bool is_nccl2(NcclKind kind) {
  return kind == NcclKind::nccl2 || kind == NcclKind::nccl2_lazy;
}
const char* backend_name(NcclKind kind);

enum class Method : std::uint8_t {
  broadcast,
  all_reduce,
  all_reduce_coalesced,
  reduce,
  all_gather,
  all_gather_uneven,
  all_gather_flat,
  all_gather_coalesced,
  reduce_scatter,
  reduce_scatter_uneven,
  reduce_scatter_flat,
  reduce_scatter_coalesced,
  gather,
  scatter,
  all_to_all_flat,
  all_to_all,
  barrier,
  send,
  recv,
  coalesced,  // all calls between startCoalescing() and endCoalescing()
};

inline bool is_p2p(Method method) { return method == Method::send || method == Method::recv; }

struct MethodNames {
  const char* event;        // in the profiler, after "nccl:"
  const char* param_comms;  // the "Collective name" of record_param_comms
  const char* recorded;     // in the flight recorder, after the backend's name
};
MethodNames names_of(Method method, NcclKind kind);
c10d::OpType op_type_of(Method method);

// One call, as the program has made it.
struct MethodCall {
  Method method{};
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  bool asynchronous = true;  // on the communicator's stream, or else on the current one
  int peer = -1;             // or root
  std::vector<std::int64_t> input_splits;
  std::vector<std::int64_t> output_splits;
};

// A process group, as the profiler and the flight recorder name it.
struct GroupLabel {
  NcclKind kind{};
  int id = 0;  // among the rank's groups
  std::string name;
  std::string description;
  std::vector<int> members;
  int rank = 0;
};

// What is still known of a call once its tensors are gone.
struct CallLabel {
  std::shared_ptr<const GroupLabel> group;
  Method method{};
  std::uint64_t sequence = 0;
  bool is_p2p = false;
  std::int64_t elements_in = 0;
  std::int64_t elements_out = 0;
};

}  // namespace manyrank::pytorch
