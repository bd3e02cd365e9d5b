#include "real_nccl.h"

namespace manyrank::parallel {
namespace {

[[noreturn]] void refuse_nccl() {
  throw std::invalid_argument(
      "this build has no NCCL: it needs a CUDA build of LibTorch, and the headers of CUDA and "
      "NCCL");
}

}  // namespace

c10::Device select_gpu(int /*index*/) { refuse_nccl(); }

BackendPtr make_nccl(const c10::intrusive_ptr<c10d::Store>& /*store*/, int /*rank*/, int /*size*/,
                     c10::Device /*gpu*/) {
  refuse_nccl();
}

}  // namespace manyrank::parallel
