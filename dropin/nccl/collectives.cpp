// The calls that move data, with NCCL's checks in NCCL's order.

#include "comm.h"
#include "manyrank/sim/graph.h"

using namespace manyrank::nccl;
using manyrank::fakecomm::Call;
using manyrank::fakecomm::Op;

namespace {

struct Request {
  Op op;
  const void* in;
  void* out;
  std::size_t count;
  int type;
  ncclComm_t comm;
  cudaStream_t stream;
  int peer = 0;
  int reduce_op = ncclSum;
};

void set_reduce_op(Call& call, const Comm& comm, int op) {
  if (op >= 0 && op < ncclNumOps) {
    call.reduce_op = static_cast<manyrank::fakecomm::ReduceOp>(op);
    return;
  }
  const auto made = comm.ops.find(op);
  require(made != comm.ops.end(), "op {} is unknown to this communicator", op);
  require(made->second.type == call.type || call.count == 0, "the op was made for {}, not {}",
          name_of(made->second.type), name_of(call.type));
  call.reduce_op = manyrank::fakecomm::ReduceOp::premul_sum;
  call.scale = made->second.scale;
  call.scale_at = made->second.scale_at;
}

// Real NCCL takes any pointer and fails later, or corrupts memory. So a bad one is a finding too.
manyrank::fakecomm::Buffer checked_buffer(const Comm& comm, const Call& call, const void* pointer,
                                          std::size_t blocks, std::string_view side) {
  if (call.count == 0 || blocks == 0) return {};
  require(pointer != nullptr, "the {} is null", side);
  const auto block = session().find(pointer);
  if (!block && session().is_on_card(pointer)) return {pointer, call.count * blocks};
  const std::size_t room = block ? block->room_from(pointer) / size_of(call.type) : 0;
  std::string problem;
  if (!block) {
    problem = "is not live device memory";
  } else if (block->kind == Session::Kind::device && block->device != comm.invitation.device) {
    problem = fmt::format("is on device {}, not {}", block->device, comm.invitation.device);
  } else if (call.count > room / blocks) {
    problem = fmt::format("has room for {} x {}, not {} x {}", room, name_of(call.type), blocks,
                          call.count);
  } else {
    return {pointer, call.count * blocks};
  }
  problem = fmt::format("the {} of {} {}", side, name_of(call.op), problem);
  session().fail(manyrank::sim::FindingKind::invalid_buffer, comm.invitation.job_rank, problem);
  throw Error(ncclInvalidArgument, problem);
}

// The engine would run the call once, now, and never at a launch. So this is a finding too.
void refuse_capture_on_card(const Comm& comm, cudaStream_t stream) {
  manyrank::sim::CardShare* const share = session().context().card();
  if (share == nullptr || !share->card.is_capturing(stream)) return;
  const char* const text =
      "on one shared GPU, a CUDA graph cannot capture NCCL calls: run without --on gpu, or "
      "without graphs";
  session().fail(manyrank::sim::FindingKind::rank_failed, comm.invitation.job_rank, text);
  throw Error(ncclInvalidUsage, text);
}

ncclResult_t enqueue(const Request& request) {
  const auto comm = Comm::of(request.comm);
  if (comm->revoked) throw Error(ncclInvalidUsage, "the communicator has been revoked");
  if (comm->finalized) throw Error(ncclInvalidUsage, "the communicator has been finalized");
  const manyrank::fakecomm::Communicator& communicator = comm->ready();
  require(comm->blocking || !(comm->must_be_polled || communicator.is_connecting()),
          "an earlier call is still in progress: poll ncclCommGetAsyncError first");
  require(request.peer >= 0 && request.peer < communicator.size(),
          "rank {} is not in this communicator of {}", request.peer, communicator.size());
  require(request.type >= 0 && request.type < ncclNumTypes, "there is no type {}", request.type);

  OpenGroup& group = OpenGroup::get();
  Call& call = group.blank_call();
  call.op = request.op;
  call.type = static_cast<manyrank::fakecomm::DataType>(request.type);
  call.count = request.count;
  call.peer = request.peer;
  call.site = session().site();
  set_reduce_op(call, *comm, request.reduce_op);
  const auto shape = shape_of(call, communicator.rank(), communicator.size());
  call.in = {checked_buffer(*comm, call, request.in, shape.in, "input")};
  call.out = {checked_buffer(*comm, call, request.out, shape.out, "output")};
  if (call.op == Op::all_to_all && call.count == 0) return ncclSuccess;

  // No finding, because programs that only measure time do this, NVIDIA's own among them.
  if (call.op == Op::all_to_all && request.in == request.out && communicator.size() > 1) {
    call.undefined = true;
    session().context().post(
        manyrank::sim::Notice{"ncclAlltoAll ran in place, where its result is undefined; the "
                              "output was filled with 0xFF"});
  }

  refuse_capture_on_card(*comm, request.stream);
  Caller::current().count_as_active();
  const auto stream = session().enter_stream(request.stream, communicator.device());
  if (const auto capture = session().context().capture_info(stream); capture && call.count != 0) {
    comm->captures.insert(capture.id);
  }
  return group.add(comm, stream, call);
}

}  // namespace

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::all_reduce, in, out, count, raw(type), comm, stream, 0, raw(op)});
  });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::reduce, in, out, count, raw(type), comm, stream, root, raw(op)});
  });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::reduce_scatter, in, out, count, raw(type), comm, stream, 0, raw(op)});
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::broadcast, in, out, count, raw(type), comm, stream, root});
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::broadcast, buffer, buffer, count, raw(type), comm, stream, root});
  });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return guarded(
      __func__, [&] { return enqueue({Op::all_gather, in, out, count, raw(type), comm, stream}); });
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return guarded(
      __func__, [&] { return enqueue({Op::all_to_all, in, out, count, raw(type), comm, stream}); });
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::gather, in, out, count, raw(type), comm, stream, root});
  });
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::scatter, in, out, count, raw(type), comm, stream, root});
  });
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::send, in, nullptr, count, raw(type), comm, stream, peer});
  });
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return guarded(__func__, [&] {
    return enqueue({Op::recv, nullptr, out, count, raw(type), comm, stream, peer});
  });
}
