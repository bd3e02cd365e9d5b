// The CUDA back end against the CPU's kernels, through NCCL's and CUDA's own calls. It runs on a
// GPU, or with MANYRANK_CARD=virtual on the stand-in. Any argument keeps it to the first profile.

#include <dlfcn.h>

#include <iostream>

#include "../cpp/reference.h"
#include "manyrank/fakecomm/network.h"
#include "manyrank/run.h"

namespace {

using manyrank::Options;
using manyrank::Rank;
using manyrank::fakecomm::Call;
using manyrank::fakecomm::Op;
using manyrank::sim::Bytes;
using reference::DataType;
using reference::ReduceOp;

template <typename Result>
void require_success(Result result) {
  if (result != 0) throw std::runtime_error("a call returned " + std::to_string(result));
}

// The CUDA toolkit may hold a real libnccl.so.2, and results from that say nothing about ours.
void require_the_fake() {
  Dl_info nccl{};
  Dl_info fake{};
  dladdr(dlsym(RTLD_DEFAULT, "ncclAllReduce"), &nccl);
  dladdr(dlsym(RTLD_DEFAULT, "manyrank_stands_in"), &fake);
  if (fake.dli_fbase != nullptr && fake.dli_fbase == nccl.dli_fbase) return;
  throw std::runtime_error(std::string("this test needs manyrank's NCCL, but has loaded ") +
                           (nccl.dli_fname != nullptr ? nccl.dli_fname : "none"));
}

// Seeded inputs for all ranks, and the outputs that the CPU gives.
struct Case {
  Case(const Options& options, Op op, DataType type, ReduceOp reduce_op, unsigned seed)
      : in_place(op == Op::all_reduce && seed % 2 == 0) {
    std::mt19937_64 random(seed);
    const std::size_t count = 1 + random() % (seed % 16 == 0 ? 50000 : 300);
    const int root = static_cast<int>(random() % options.ranks);
    for (int rank = 0; rank < options.ranks; ++rank) {
      Call call{.op = op, .type = type, .count = count, .peer = root, .reduce_op = reduce_op};
      call.scale = reference::random_elements(type, 1, random, false)[0];
      const auto [in, out] = shape_of(call, rank, options.ranks);
      Bytes& input = inputs.emplace_back(in * count * size_of(type));
      Bytes& output = outputs.emplace_back(out * count * size_of(type));
      reference::pack(type, reference::random_elements(type, in * count, random, seed % 4 == 1),
                      input.data());
      call.in = {{input.data(), in * count}};
      call.out = {{output.data(), out * count}};
      calls.push_back(call);
    }
    carry_out(calls, options.profile);
  }

  bool in_place;
  std::vector<Call> calls;
  std::vector<Bytes> inputs;
  std::vector<Bytes> outputs;
};

ncclResult_t enqueue(const Rank& rank, Call call, const void* in, void* out) {
  const auto type = static_cast<ncclDataType_t>(call.type);
  auto op = static_cast<ncclRedOp_t>(call.reduce_op);
  ncclComm_t comm = rank.comm();
  if (call.reduce_op == ReduceOp::premul_sum) {
    const bool on_device = rank.index() % 2 == 0;
    require_success(ncclRedOpCreatePreMulSum(
        &op, on_device ? rank.upload(std::vector{call.scale}) : &call.scale, type,
        on_device ? ncclScalarDevice : ncclScalarHostImmediate, comm));
  }
  switch (call.op) {
    case Op::all_reduce:
      return ncclAllReduce(in, out, call.count, type, op, comm, rank.stream());
    case Op::reduce:
      return ncclReduce(in, out, call.count, type, op, call.peer, comm, rank.stream());
    case Op::reduce_scatter:
      return ncclReduceScatter(in, out, call.count, type, op, comm, rank.stream());
    case Op::broadcast:
      return ncclBroadcast(in, out, call.count, type, call.peer, comm, rank.stream());
    default:
      return ncclAllGather(in, out, call.count, type, comm, rank.stream());
  }
}

// The host does not wait between the program's copies and the call, so the streams must.
void perform(const Rank& rank, const Case& one) {
  const Call& call = one.calls[rank.index()];
  const Bytes& input = one.inputs[rank.index()];
  Bytes output(one.outputs[rank.index()].size());
  const std::size_t skew = (rank.index() + call.count) % 2 * size_of(call.type);
  std::byte* memory = nullptr;
  require_success(cudaMalloc(&memory, skew + input.size() + output.size() + 1));
  std::byte* const in = memory + skew;
  std::byte* const out = one.in_place ? in : in + input.size();
  cudaStream_t stream = rank.stream();
  require_success(cudaMemcpyAsync(in, input.data(), input.size(), cudaMemcpyHostToDevice, stream));
  require_success(enqueue(rank, call, in, out));
  require_success(
      cudaMemcpyAsync(output.data(), out, output.size(), cudaMemcpyDeviceToHost, stream));
  require_success(cudaStreamSynchronize(stream));
  require_success(cudaFree(memory));
  if (output == one.outputs[rank.index()]) return;
  throw std::runtime_error(std::string(name_of(call.op)) + " by " +
                           std::string(name_of(call.reduce_op)) + " of " +
                           std::to_string(call.count) + " x " + std::string(name_of(call.type)) +
                           " differs from the CPU's");
}

// Returns the number of cases.
std::size_t compare(Options options) {
  options.on = manyrank::On::gpu;
  options.profile.buffer_bytes[0] = 65536;
  std::vector<Case> cases;
  for (const DataType type : reference::kAllTypes) {
    for (const ReduceOp by : reference::kAllOps) {
      if (options.ranks == 1 && type >= DataType::float8_e4m3 && by >= ReduceOp::avg) continue;
      for (const Op op :
           {Op::all_reduce, Op::reduce, Op::reduce_scatter, Op::broadcast, Op::all_gather}) {
        if (reduces(op) || by == ReduceOp::sum)
          cases.emplace_back(options, op, type, by, cases.size());
      }
    }
  }
  const manyrank::Report report = manyrank::run(options, [&](Rank& rank) {
    int device = -1;
    require_success(cudaGetDevice(&device));
    if (device != rank.device()) throw std::runtime_error("the rank's device is not selected");
    for (const Case& one : cases) perform(rank, one);
  });
  if (!report.findings.empty()) throw std::runtime_error(report.to_text());
  return cases.size();
}

}  // namespace

int main(int count, char** /*arguments*/) try {
  require_the_fake();
  std::vector<Options> jobs{
      {.ranks = 3},
      {.ranks = 1},
      {.ranks = 4, .profile = {.channels = 3, .rings = {{0, 2, 1, 3}, {3, 2, 1, 0}}}},
      {.ranks = 5, .profile = {.protocols = "LL"}},
      {.ranks = 8, .nodes = 8, .profile = {.algorithms = "ring;allreduce:tree", .channels = 2}}};
  if (count > 1) jobs.resize(1);
  std::size_t cases = 0;
  for (const Options& options : jobs) cases += compare(options);
  std::cout << cases << " collectives equal the CPU's, bit for bit\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
