// CUDA graphs through the C runtime, on each kind of rank.

#include <array>
#include <set>
#include <thread>

#include "hosts.h"
#include "manyrank/dropin/session.h"

extern "C" cudaError_t cudaGraphAddEmptyNode();

namespace manyrank::graphs_test {
namespace {

using Body = std::function<void(Rank&)>;
using Ints = std::vector<int>;
using Work = std::function<void()>;

constexpr int kOnes = 0x01010101;  // an int after a memset to 1

class Graphs : public testing::TestWithParam<test::Hosting> {
 protected:
  static Report run(int ranks, const Body& body) {
    return run_in_test({.ranks = ranks, .host = GetParam().host}, body);
  }
  static void run_clean(int ranks, const Body& body) {
    const Report report = run(ranks, body);
    EXPECT_TRUE(report.findings.empty() && report.warnings.empty()) << report.to_text();
  }
  // For a body whose calls are rejected.
  static void run_warned(const Body& body) {
    const Report report = run(1, [&](Rank& rank) {
      dropin::Caller::current().in_user_code = false;  // each line would take a run of addr2line
      body(rank);
    });
    EXPECT_TRUE(report.findings.empty()) << report.to_text();
    ASSERT_FALSE(report.warnings.empty());
    for (const Finding& one : report.warnings) EXPECT_EQ(one.kind, FindingKind::invalid_call);
  }
};
INSTANTIATE_TEST_SUITE_P(Hosts, Graphs, testing::ValuesIn(test::all_hosts()), test::host_name);

cudaStream_t new_stream(unsigned int flags = cudaStreamNonBlocking) {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, flags), cudaSuccess);
  return stream;
}

cudaEvent_t record(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  cudaEventCreate(&event);
  EXPECT_EQ(cudaEventRecord(event, stream), cudaSuccess);
  return event;
}

void order(cudaStream_t first, cudaStream_t then) {
  EXPECT_EQ(cudaStreamWaitEvent(then, record(first)), cudaSuccess);
}

void begin(cudaStream_t stream, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
  EXPECT_EQ(cudaStreamBeginCapture(stream, mode), cudaSuccess);
}

cudaError_t end(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  const cudaError_t code = cudaStreamEndCapture(stream, &graph);
  EXPECT_EQ(graph != nullptr, code == cudaSuccess);
  return code;
}

cudaStreamCaptureStatus status_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  EXPECT_EQ(cudaStreamIsCapturing(stream, &status), cudaSuccess);
  return status;
}

cudaGraph_t capture(cudaStream_t stream, const Work& work,
                    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
  cudaGraph_t graph = nullptr;
  begin(stream, mode);
  work();
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  return graph;
}

cudaGraphExec_t instantiate(cudaGraph_t graph) {
  cudaGraphExec_t executable = nullptr;
  EXPECT_EQ(cudaGraphInstantiate(&executable, graph, nullptr, nullptr, 0), cudaSuccess);
  return executable;
}

void launch(cudaGraphExec_t executable, cudaStream_t stream) {
  EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
}

void sum(int* data, std::size_t count, ncclComm_t comm, cudaStream_t stream) {
  EXPECT_EQ(ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream), ncclSuccess);
}

void expect_finding(const Report& report, FindingKind kind, const Ints& ranks,
                    const std::set<int>& lines) {
  ASSERT_EQ(report.findings.size(), 1) << report.to_text();
  const Finding& finding = report.findings[0];
  std::set<int> found;
  for (const sim::RankSite& one : finding.sites) found.insert(one.site.line);
  EXPECT_EQ(std::tie(finding.kind, finding.ranks, found), std::tie(kind, ranks, lines))
      << report.to_text();
}

// What a graph does.

TEST_P(Graphs, ACaptureRunsNothingAndEachLaunchRunsAll) {
  run_clean(3, [](Rank& rank) {
    struct Host {
      int in = -1;
      int out = -1;
      Ints seen;
    } host;
    cudaStream_t stream = rank.stream();
    int* const data = rank.upload<int>({7, 7});
    cudaGraph_t graph = capture(stream, [&] {
      cudaMemcpyAsync(data, &host.in, sizeof(int), cudaMemcpyHostToDevice, stream);
      cudaMemsetAsync(data + 1, 1, sizeof(int), stream);
      sum(data, 2, rank.comm(), stream);
      cudaMemcpyAsync(&host.out, data, sizeof(int), cudaMemcpyDeviceToHost, stream);
      const auto note = [](void* own) {
        static_cast<Host*>(own)->seen.push_back(static_cast<Host*>(own)->out);
      };
      cudaLaunchHostFunc(stream, note, &host);
    });
    EXPECT_EQ(rank.download(data, 2), (Ints{7, 7}));

    std::size_t nodes = 0;
    cudaGraph_t clone = nullptr;
    cudaGraphClone(&clone, graph);
    cudaGraphDestroy(graph);
    cudaGraphGetNodes(clone, nullptr, &nodes);
    EXPECT_EQ(nodes, 5);
    cudaGraphExec_t executable = instantiate(clone);
    cudaGraphDestroy(clone);
    cudaGraphUpload(executable, stream);
    for (const int factor : {1, 10}) {
      host.in = factor * (rank.index() + 1);
      launch(executable, stream);
      EXPECT_EQ(rank.download(data, 2), (Ints{6 * factor, 3 * kOnes}));
    }
    EXPECT_EQ(host.seen, (Ints{6, 60}));
    EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  });
}

TEST_P(Graphs, BranchesJoinAndLaunchesOnAnyStreamTakeTurns) {
  run_clean(2, [](Rank& rank) {
    int* const data = rank.upload<int>({rank.index() + 1, 0, 0});
    cudaStream_t first = new_stream(cudaStreamDefault);
    cudaGraphExec_t executable = instantiate(capture(first, [&] {
      cudaStream_t side = new_stream(cudaStreamDefault);
      order(first, side);
      EXPECT_EQ(status_of(side), cudaStreamCaptureStatusActive);
      ncclGroupStart();
      ncclSend(data, 1, ncclInt, 1 - rank.index(), rank.comm(), side);
      ncclRecv(data + 1, 1, ncclInt, 1 - rank.index(), rank.comm(), side);
      ncclGroupEnd();
      cudaMemsetAsync(data + 2, 1, sizeof(int), first);
      order(side, first);
      EXPECT_EQ(cudaStreamDestroy(side), cudaSuccess);
      sum(data, 1, rank.comm(), first);
    }));
    launch(executable, nullptr);
    launch(executable, new_stream());
    launch(executable, rank.stream());
    EXPECT_EQ(rank.download(data, 3), (Ints{12, 6, kOnes}));
  });
}

TEST_P(Graphs, ACapturedCallMatchesAnotherRanksPlainOne) {
  run_clean(2, [](Rank& rank) {
    int* const data = rank.upload<int>({rank.index() + 1});
    const Work work = [&] { sum(data, 1, rank.comm(), cudaStreamPerThread); };
    rank.index() == 0 ? work() : launch(instantiate(capture(cudaStreamPerThread, work)), nullptr);
    cudaDeviceSynchronize();
    EXPECT_EQ(rank.download(data, 1), Ints{3});
  });
}

// The first launch has more calls than a stream has room for, and must return before they match.
TEST_P(Graphs, OneThreadLaunchesLongGraphsOnTwoDevices) {
  run_clean(2, [](Rank& rank) {
    if (rank.index() != 0) return;
    std::array<ncclComm_t, 2> comms{};
    std::array<cudaStream_t, 2> streams{};
    std::array<int*, 2> data{};
    ASSERT_EQ(ncclCommInitAll(comms.data(), 2, nullptr), ncclSuccess);
    for (const int device : {0, 1}) {
      cudaSetDevice(device);
      cudaMalloc(&data.at(device), 2 * sizeof(int));
      cudaMemset(data.at(device), 1, sizeof(int));
      streams.at(device) = new_stream(cudaStreamDefault);
    }
    for (cudaStream_t stream : streams) begin(stream);
    for (std::size_t call = 0; call < sim::Context::kQueueDepth + 2; ++call) {
      ncclGroupStart();
      for (const int at : {0, 1}) {
        ncclAllReduce(data[at], data[at] + 1, 1, ncclInt, ncclSum, comms[at], streams[at]);
      }
      ncclGroupEnd();
    }
    for (cudaStream_t stream : streams) {
      cudaGraph_t graph = nullptr;
      cudaStreamEndCapture(stream, &graph);
      launch(instantiate(graph), stream);
    }
    int total = 0;
    cudaMemcpy(&total, data[1] + 1, sizeof(int), cudaMemcpyDeviceToHost);
    EXPECT_EQ(total, 2 * kOnes);
  });
}

TEST_P(Graphs, ALaunchOnAnotherDevicesStreamIsInItsOrder) {
  run_clean(2, [](Rank& rank) {
    int* const data = rank.upload<int>({0});
    cudaGraphExec_t executable =
        instantiate(capture(rank.stream(), [&] { sum(data, 1, rank.comm(), rank.stream()); }));
    cudaSetDevice(1 - rank.index());
    cudaStream_t foreign = new_stream();
    cudaSetDevice(rank.index());
    cudaMemsetAsync(data, 1, sizeof(int), rank.stream());
    order(rank.stream(), foreign);
    launch(executable, foreign);
    cudaStreamSynchronize(foreign);
    EXPECT_EQ(rank.download(data, 1), Ints{2 * kOnes});
  });
}

TEST_P(Graphs, ExternalEventsOrderEachLaunchWithOtherStreams) {
  run_clean(1, [](Rank& rank) {
    int* const data = rank.upload<int>({0, 0});
    cudaStream_t producer = new_stream();
    cudaStream_t stream = new_stream();
    cudaEvent_t ready = record(producer);
    cudaEvent_t done = record(stream);
    cudaGraphExec_t executable = instantiate(capture(stream, [&] {
      cudaStreamWaitEvent(stream, ready, cudaEventWaitExternal);
      cudaMemcpyAsync(data + 1, data, sizeof(int), cudaMemcpyDefault, stream);
      cudaEventRecordWithFlags(done, stream, cudaEventRecordExternal);
    }));
    cudaMemsetAsync(data, 1, sizeof(int), producer);
    cudaEventRecord(ready, producer);
    launch(executable, stream);
    cudaStreamWaitEvent(rank.stream(), done);
    EXPECT_EQ(rank.download(data + 1, 1), Ints{kOnes});
  });
}

TEST_P(Graphs, AnUpdateTakesNewArgumentsButNoNewShape) {
  run_clean(1, [](Rank& rank) {
    int* const data = rank.upload<int>({0, 0});
    cudaStream_t stream = rank.stream();
    const auto fills = [&](int value, cudaStream_t second) {
      return capture(stream, [&] {
        order(stream, second);
        cudaMemsetAsync(data, value, sizeof(int), stream);
        cudaMemsetAsync(data + 1, value, sizeof(int), second);
        order(second, stream);
      });
    };
    cudaGraph_t copies = capture(stream, [&] {
      cudaMemsetAsync(data, 0, sizeof(int), stream);
      cudaMemcpyAsync(data + 1, data, sizeof(int), cudaMemcpyDefault, stream);
    });
    cudaGraphExec_t executable = instantiate(fills(1, stream));
    cudaGraphExecUpdateResultInfo info{};
    EXPECT_EQ(cudaGraphExecUpdate(executable, fills(2, stream), &info), cudaSuccess);
    EXPECT_EQ(cudaGraphExecUpdate(executable, fills(3, new_stream()), &info),
              cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(info.result, cudaGraphExecUpdateErrorTopologyChanged);
    EXPECT_EQ(cudaGraphExecUpdate(executable, copies, nullptr, &info.result),
              cudaErrorGraphExecUpdateFailure);
    EXPECT_EQ(info.result, cudaGraphExecUpdateErrorNodeTypeChanged);
    launch(executable, stream);
    EXPECT_EQ(rank.download(data, 2), Ints(2, 2 * kOnes));
  });
}

// Findings at a launch. No call whose line they name is the last of its function, where the
// compiler would make it a tail call.

TEST_P(Graphs, AMismatchNamesTheLineOfTheCapture) {
  const int line = __LINE__ + 4;
  const Report report = run(2, [](Rank& rank) {
    int* const data = rank.upload<int>({1, 2});
    begin(rank.stream());
    ncclAllReduce(data, data, 1 + rank.index(), ncclInt, ncclSum, rank.comm(), rank.stream());
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(rank.stream(), &graph);
    cudaGraphLaunch(instantiate(graph), rank.stream());
    rank.synchronize();
  });
  expect_finding(report, FindingKind::collective_mismatch, {0, 1}, {line});
}

TEST_P(Graphs, AMissingLaunchIsADeadlock) {
  const int line = __LINE__ + 4;
  const Report report = run(2, [](Rank& rank) {
    int* const data = rank.upload<int>({1});
    begin(rank.stream());
    ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(rank.stream(), &graph);
    if (rank.index() == 0) cudaGraphLaunch(instantiate(graph), rank.stream());
    rank.synchronize();
  });
  ASSERT_EQ(report.findings.size(), 1) << report.to_text();
  EXPECT_EQ(report.findings[0].kind, FindingKind::deadlock);
  EXPECT_EQ(report.findings[0].ranks, (Ints{0, 1}));
  EXPECT_EQ(report.findings[0].sites.at(0).site.line, line);
}

TEST_P(Graphs, BranchesThatShareMemoryRace) {
  const int line = __LINE__ + 6;
  const Report report = run(1, [](Rank& rank) {
    int* const data = rank.upload<int>({1});
    cudaStream_t side = new_stream();
    cudaGraph_t graph = capture(rank.stream(), [&] {
      order(rank.stream(), side);
      cudaMemsetAsync(data, 1, sizeof(int), rank.stream());
      cudaMemsetAsync(data, 2, sizeof(int), side);
      order(side, rank.stream());
    });
    cudaGraphLaunch(instantiate(graph), rank.stream());
  });
  expect_finding(report, FindingKind::stream_race, {0}, {line, line + 1});
}

TEST_P(Graphs, TwoExecutablesOfOneGraphDoNotTakeTurns) {
  const int line = __LINE__ + 6;
  const Report report = run(1, [](Rank& rank) {
    int* const data = rank.upload<int>({1});
    cudaStream_t side = new_stream();
    cudaGraph_t graph = capture(rank.stream(), [&] {
      order(rank.stream(), side);
      cudaMemsetAsync(data, 1, sizeof(int), side);
      order(side, rank.stream());
    });
    cudaGraphLaunch(instantiate(graph), rank.stream());
    cudaGraphLaunch(instantiate(graph), side);
  });
  expect_finding(report, FindingKind::stream_race, {0}, {line});
}

TEST_P(Graphs, ALaunchAfterAFreeIsFoundEvenIfTheAddressIsInUseAgain) {
  const int line = __LINE__ + 4;
  const Report report = run(2, [](Rank& rank) {
    int* data = rank.upload<int>({1});
    begin(rank.stream());
    cudaMemsetAsync(data, 1, sizeof(int), rank.stream());
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(rank.stream(), &graph);
    if (rank.index() == 1) cudaFree(data);
    cudaMalloc(&data, sizeof(int));
    cudaGraphLaunch(instantiate(graph), rank.stream());
    rank.synchronize();
  });
  expect_finding(report, FindingKind::invalid_buffer, {1}, {line, line + 5});
}

// What a capture refuses.

struct Things {
  cudaStream_t stream = new_stream(cudaStreamDefault);  // the one that captures
  cudaStream_t other = new_stream();
  cudaEvent_t earlier = record(other);
  cudaGraphExec_t empty = instantiate(capture(other, [] {}));
  int* data = nullptr;
  void* spare = nullptr;
  int value = 0;
};

struct Refusal {
  int line;
  cudaError_t code;
  std::function<cudaError_t(Things&)> call;
};

#define REFUSAL(code, ...)                                                  \
  Refusal {                                                                 \
    __LINE__, code, []([[maybe_unused]] Things& it) { return __VA_ARGS__; } \
  }

constexpr cudaError_t kUnsupported = cudaErrorStreamCaptureUnsupported;

void ignore_status(cudaStream_t /*stream*/, cudaError_t /*status*/, void* /*data*/) {}

void expect_refusal(const Refusal& refusal, Things& things, cudaStreamCaptureMode mode) {
  SCOPED_TRACE("the refusal on line " + std::to_string(refusal.line));
  begin(things.stream, mode);
  EXPECT_EQ(refusal.call(things), refusal.code);
  EXPECT_EQ(status_of(things.stream), cudaStreamCaptureStatusInvalidated);
  EXPECT_EQ(cudaMemsetAsync(things.data, 0, 1, things.stream), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(cudaStreamWaitEvent(things.stream, things.earlier), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(end(things.stream), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(status_of(things.stream), cudaStreamCaptureStatusNone);
}

TEST_P(Graphs, SomeCallsInvalidateACaptureOfAnyMode) {
  const std::array refusals{
      REFUSAL(kUnsupported, cudaStreamSynchronize(it.stream)),
      REFUSAL(kUnsupported, cudaStreamQuery(it.stream)),
      REFUSAL(kUnsupported, cudaDeviceSynchronize()),
      REFUSAL(kUnsupported, cudaStreamAddCallback(it.stream, ignore_status, nullptr, 0)),
      REFUSAL(kUnsupported, cudaGraphLaunch(it.empty, it.stream)),
      REFUSAL(cudaErrorCapturedEvent, cudaEventQuery(record(it.stream))),
      REFUSAL(cudaErrorCapturedEvent, cudaEventSynchronize(record(it.stream))),
      REFUSAL(cudaErrorStreamCaptureIsolation, cudaStreamWaitEvent(it.stream, it.earlier)),
      REFUSAL(cudaErrorStreamCaptureImplicit, cudaMemset(it.data, 0, 1)),
      REFUSAL(cudaErrorStreamCaptureImplicit, cudaMemcpy(&it.value, it.data, 1, cudaMemcpyDefault)),
      REFUSAL(cudaErrorStreamCaptureUnmatched, order(it.stream, it.other), end(it.other)),
      REFUSAL(cudaErrorNotSupported, cudaMallocAsync(&it.data, 1, it.stream)),
      REFUSAL(cudaErrorNotSupported, cudaFreeAsync(it.data, it.stream)),
  };
  run_warned([&](Rank& rank) {
    Things things{.data = rank.upload<int>({1})};
    for (const Refusal& refusal : refusals) {
      expect_refusal(refusal, things, cudaStreamCaptureModeGlobal);
      expect_refusal(refusal, things, cudaStreamCaptureModeRelaxed);
    }
  });
}

TEST_P(Graphs, UnsafeCallsNeedARelaxedCaptureOrARelaxedThread) {
  const std::array refusals{
      REFUSAL(kUnsupported, cudaMalloc(&it.spare, 1)),
      REFUSAL(kUnsupported, cudaMallocHost(&it.spare, 1)),
      REFUSAL(kUnsupported, cudaFree(it.data)),
      REFUSAL(kUnsupported, cudaStreamSynchronize(it.other)),
      REFUSAL(kUnsupported, cudaEventQuery(it.earlier)),
      REFUSAL(kUnsupported, cudaMemcpy(&it.value, it.data, 1, cudaMemcpyDefault)),
  };
  run_warned([&](Rank& rank) {
    for (const Refusal& refusal : refusals) {
      Things things{.stream = new_stream(), .data = rank.upload<int>({1})};
      expect_refusal(refusal, things, cudaStreamCaptureModeGlobal);
      expect_refusal(refusal, things, cudaStreamCaptureModeThreadLocal);
      const Work allowed = [&] { EXPECT_EQ(refusal.call(things), cudaSuccess) << refusal.line; };
      capture(things.stream, allowed, cudaStreamCaptureModeRelaxed);

      things.data = rank.upload<int>({1});
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
      capture(things.stream, allowed);
      cudaThreadExchangeStreamCaptureMode(&mode);
    }
  });
}

TEST_P(Graphs, TheBeginningAndTheEndHaveRules) {
  run_warned([](Rank& rank) {
    Things things{.data = rank.upload<int>({1})};
    EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal), kUnsupported);
    EXPECT_EQ(end(things.stream), cudaErrorIllegalState);

    begin(things.stream);
    cudaStreamCaptureStatus status{};
    EXPECT_EQ(cudaStreamBeginCapture(things.stream, cudaStreamCaptureModeGlobal),
              cudaErrorIllegalState);
    EXPECT_EQ(cudaStreamIsCapturing(nullptr, &status), cudaErrorStreamCaptureImplicit);
    order(things.stream, things.other);
    std::array<unsigned long long, 2> ids{};
    cudaStreamGetCaptureInfo(things.stream, &status, ids.data());
    cudaStreamGetCaptureInfo(things.other, &status, &ids[1]);
    EXPECT_TRUE(status == cudaStreamCaptureStatusActive && ids[0] != 0 && ids[0] == ids[1]);
    cudaMemsetAsync(things.data, 0, 1, things.other);
    EXPECT_EQ(end(things.stream), cudaErrorStreamCaptureUnjoined);

    begin(things.stream);
    begin(things.other);
    EXPECT_EQ(cudaStreamWaitEvent(things.other, record(things.stream)),
              cudaErrorStreamCaptureMerge);
    EXPECT_EQ(end(things.stream), cudaErrorStreamCaptureInvalidated);
    EXPECT_STREQ(cudaGetErrorName(end(things.other)), "cudaErrorStreamCaptureInvalidated");

    begin(things.stream);
    cudaStreamDestroy(things.stream);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(rank.download(things.data, 1), Ints{1});
  });
}

TEST_P(Graphs, NcclRefusesAGroupThatIsPartlyCaptured) {
  run_warned([](Rank& rank) {
    Things things{.data = rank.upload<int>({1, 2})};
    begin(things.stream);
    ncclGroupStart();
    sum(things.data, 1, rank.comm(), things.stream);
    sum(things.data + 1, 1, rank.comm(), things.other);
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
    EXPECT_EQ(ncclBcast(things.data, 1, ncclInt, 0, rank.comm(), nullptr), ncclUnhandledCudaError);
    EXPECT_EQ(end(things.stream), cudaErrorStreamCaptureInvalidated);
  });
}

TEST_P(Graphs, BadHandlesAndSingleNodesAreRefused) {
  run_warned([](Rank& rank) {
    cudaGraph_t graph = capture(rank.stream(), [] {});
    cudaGraphExec_t executable = instantiate(graph);
    cudaGraphNode_t node = nullptr;
    std::size_t count = 1;
    EXPECT_EQ(cudaGraphGetNodes(graph, &node, &count), cudaErrorNotSupported);
    EXPECT_EQ(cudaGraphAddEmptyNode(), cudaErrorNotSupported);
    EXPECT_EQ(cudaGraphInstantiateWithFlags(&executable, graph, 4), cudaErrorInvalidValue);
    cudaGraphDestroy(graph);
    cudaGraphExecDestroy(executable);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaErrorInvalidValue);
    EXPECT_EQ(cudaGraphLaunch(executable, nullptr), cudaErrorInvalidValue);
    EXPECT_EQ(cudaGraphInstantiate(&executable, graph), cudaErrorInvalidValue);
  });
}

TEST_P(Graphs, AnIgnoredRefusalIsAWarningAtItsLine) {
  const int line = __LINE__ + 3;
  const Report report = run(2, [](Rank& rank) {
    begin(rank.stream());
    if (rank.index() == 1) cudaStreamSynchronize(rank.stream());
    cudaGetLastError();
  });
  ASSERT_EQ(report.warnings.size(), 1) << report.to_text();
  EXPECT_EQ(report.warnings[0].kind, FindingKind::invalid_call);
  EXPECT_EQ(report.warnings[0].ranks, Ints{1});
  EXPECT_EQ(report.warnings[0].sites.at(0).site.line, line);
}

TEST_P(Graphs, ACommunicatorThatEndsBeforeItsGraphIsAWarning) {
  const int line = __LINE__ + 7;
  const Report report = run(3, [](Rank& rank) {
    int* const data = rank.upload<int>({1});
    cudaGraph_t graph = capture(rank.stream(), [&] { sum(data, 1, rank.comm(), rank.stream()); });
    cudaGraphExec_t executable = instantiate(graph);
    if (rank.index() != 1) cudaGraphDestroy(graph);
    if (rank.index() != 2) cudaGraphExecDestroy(executable);
    ncclCommDestroy(rank.comm());
    cudaGetLastError();
  });
  ASSERT_EQ(report.warnings.size(), 1) << report.to_text();
  EXPECT_EQ(report.warnings[0].kind, FindingKind::invalid_call);
  EXPECT_EQ(report.warnings[0].ranks, (Ints{1, 2}));
  EXPECT_EQ(report.warnings[0].sites.at(0).site.line, line);
}

// As a second thread of a program would make it, which shares the first one's devices.
cudaError_t on_another_thread(const std::function<cudaError_t()>& call) {
  cudaError_t code = cudaErrorUnknown;
  std::thread([&, session = dropin::Caller::current().rank_session] {
    dropin::Caller::current().rank_session = session;
    code = call();
  }).join();
  return code;
}

MANYRANK_TEST(GraphThreads, TheModeSaysWhatOtherThreadsMayDo, 1) {
  const auto allocate = [] {
    void* block = nullptr;
    return cudaMalloc(&block, 1);
  };
  const auto allocate_locally = [&] {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
    cudaThreadExchangeStreamCaptureMode(&mode);
    return allocate();
  };
  const auto end_it = [&] { return end(rank.stream()); };

  begin(rank.stream(), cudaStreamCaptureModeGlobal);
  EXPECT_EQ(on_another_thread(allocate_locally), cudaSuccess);
  EXPECT_EQ(on_another_thread(allocate), kUnsupported);
  EXPECT_EQ(end_it(), cudaErrorStreamCaptureInvalidated);

  begin(rank.stream(), cudaStreamCaptureModeThreadLocal);
  EXPECT_EQ(on_another_thread(allocate), cudaSuccess);
  EXPECT_EQ(on_another_thread(end_it), cudaErrorStreamCaptureWrongThread);
  EXPECT_EQ(end_it(), cudaSuccess);

  begin(rank.stream(), cudaStreamCaptureModeRelaxed);
  EXPECT_EQ(on_another_thread(end_it), cudaSuccess);
}

TEST(GraphsOnACard, HoldCopiesButNoNcclCall) {
  const Options options{.ranks = 1, .on = test::emulated_gpu().on};
  const int line = __LINE__ + 7;
  const Report report = run_in_test(options, [](Rank& rank) {
    int* const data = rank.upload<int>({0});
    const Work fill = [&] { cudaMemsetAsync(data, 1, sizeof(int), rank.stream()); };
    launch(instantiate(capture(rank.stream(), fill)), rank.stream());
    EXPECT_EQ(rank.download(data, 1), Ints{kOnes});
    begin(rank.stream(), cudaStreamCaptureModeRelaxed);
    ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
    end(rank.stream());
  });
  expect_finding(report, FindingKind::rank_failed, {0}, {line});
  EXPECT_NE(report.to_text().find("without --on gpu"), std::string::npos);
}

}  // namespace
}  // namespace manyrank::graphs_test
