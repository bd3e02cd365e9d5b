#include "orders/algorithms.h"

#include <fmt/format.h>

namespace manyrank::fakecomm {

std::string name_of_version(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

bool can_reduce(Algorithm algorithm, DataType type, ReduceOp op, int version) {
  if (algorithm == Algorithm::pat) return op < ReduceOp::avg || version >= kNewPatVersion;
  if (algorithm != Algorithm::nvls && algorithm != Algorithm::nvls_tree) return true;
  const bool compares = op == ReduceOp::min || op == ReduceOp::max;
  const bool is_wide_float = type == DataType::float32 || type == DataType::float64;
  return size_of(type) > 1 && (op == ReduceOp::sum || (compares && !is_wide_float));
}

std::string why_rounded_once(Algorithm algorithm) {
  std::string_view cause = "CollNet adds inside the network";
  if (algorithm == Algorithm::nvls) cause = "NVLS adds inside the switch";
  if (algorithm == Algorithm::nvls_tree) cause = "NVLSTree adds inside the switch";
  if (algorithm == Algorithm::symmetric) cause = "symmetric windows have kernels of their own";
  return fmt::format("{}, in an order that manyrank cannot follow, so the result was rounded once",
                     cause);
}

Fusion fusion_of(DataType type, Protocol protocol, int architecture) {
  if (protocol != Protocol::ll128) {
    return architecture == 80 && type == DataType::bfloat16 ? Fusion::none : Fusion::all;
  }
  // From sm_100 on, each release of NCCL fuses other elements of float32.
  if (type == DataType::float32) return architecture < 100 ? Fusion::part : Fusion::unknown;
  return type == DataType::float64 ? Fusion::part : Fusion::none;
}

}  // namespace manyrank::fakecomm
