#include "distributed/timeout_error.h"

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "device/runtime.h"

namespace manyrank::pytorch {

std::exception_ptr timeout_error(const CallLabel& call, std::chrono::milliseconds timeout,
                                 std::chrono::milliseconds waited) {
  constexpr const char* kCaught = "Watchdog caught collective operation timeout: ";
  const std::string text =
      is_nccl2(call.group->kind)
          ? c10::str(kCaught, "NCCL operation timed out")
          : c10::str("[Rank ", call.group->rank, "] ", kCaught, "WorkNCCL(SeqNum=", call.sequence,
                     ", OpType=", c10d::opTypeToString(op_type_of(call.method)),
                     ", NumelIn=", call.elements_in, ", NumelOut=", call.elements_out,
                     ", Timeout(ms)=", timeout.count(), ") ran for ", waited.count(),
                     " milliseconds before timing out.");
  return std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, text));
}

void refuse_aborted(NcclKind kind, int rank, bool has_timed_out) {
  TORCH_CHECK_WITH(DistBackendError, is_nccl2(kind), "NCCL communicator was aborted on rank ", rank,
                   ". ");
  TORCH_CHECK(!has_timed_out, "NCCL operation timed out");
  C10_THROW_ERROR(Error, "NCCL communicator was aborted after a previous error");
}

void note_watchdog() {
  constexpr int kTearDown = 1;
  constexpr int kSkipCleanUp = 3;
  const int mode = c10d::getCvarInt(
      {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}, kSkipCleanUp);
  if (mode != kTearDown && mode != kSkipCleanUp) return;
  job_context().post(
      sim::Notice{"a wait timed out, after which PyTorch's watchdog may end the process on a "
                  "cluster: set TORCH_NCCL_BLOCKING_WAIT=1 or TORCH_NCCL_ASYNC_ERROR_HANDLING=0"});
}

}  // namespace manyrank::pytorch
