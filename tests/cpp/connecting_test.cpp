// Where NCCL holds the CPU: while it connects, and while it destroys a communicator.

#include <array>
#include <thread>

#include "hosts.h"
#include "manyrank/dropin/session.h"

namespace manyrank::test {
namespace {

MANYRANK_ON_EACH_HOST(Connecting);

using Body = std::function<void(manyrank::Rank&)>;

void expect_clean(const Options& options, const Body& body) {
  const Report report = run_in_test(options, body);
  EXPECT_TRUE(report.findings.empty()) << report.to_text();
}

void expect_finding(const Options& options, const Body& body, FindingKind kind,
                    const std::vector<int>& ranks, std::string_view words) {
  const Report report = run_in_test(options, body);
  SCOPED_TRACE(report.to_text());
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, kind);
  EXPECT_EQ(report.findings[0].ranks, ranks);
  EXPECT_NE(report.findings[0].message.find(words), std::string::npos);
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

ncclComm_t copy_of(ncclComm_t comm, ncclConfig_t* config = nullptr) {
  ncclComm_t copy = nullptr;
  ncclCommSplit(comm, 0, 0, &copy, config);
  return copy;
}

// Each of these has a stream and a buffer of its own, so only the CPU orders them.
ncclResult_t sum(manyrank::Rank& rank, ncclComm_t comm) {
  int* const data = rank.upload<int>({1});
  return ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, new_stream());
}
void send(manyrank::Rank& rank, int peer, ncclComm_t comm) {
  ncclSend(rank.upload<int>({1}), 1, ncclInt, peer, comm, new_stream());
}
void receive(manyrank::Rank& rank, int peer, ncclComm_t comm) {
  ncclRecv(rank.upload<int>({0}), 1, ncclInt, peer, comm, new_stream());
}

// The last rank makes its call only after the CPU of rank 0 has returned from its own.
Body last_comes_after_first(const Body& call) {
  return [=](manyrank::Rank& rank) {
    ncclComm_t gate = nullptr;
    const bool is_last = rank.index() == rank.size() - 1;
    ncclCommSplit(rank.comm(), is_last || rank.index() == 0 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &gate,
                  nullptr);
    if (is_last) copy_of(gate);
    call(rank);
    if (rank.index() == 0) copy_of(gate);
  };
}

void sum_over_all(manyrank::Rank& rank) { sum(rank, rank.comm()); }

TEST_P(Connecting, TheFirstCollectiveWaitsForEveryMember) {
  expect_finding({.ranks = 4, .host = GetParam()}, last_comes_after_first(sum_over_all),
                 FindingKind::deadlock, {0, 1, 2, 3}, "is connecting the communicator");
}

TEST_P(Connecting, LaterCollectivesDoNot) {
  expect_clean({.ranks = 4, .host = GetParam()}, [](manyrank::Rank& rank) {
    sum_over_all(rank);
    last_comes_after_first(sum_over_all)(rank);
  });
}

TEST_P(Connecting, NorDoesTheFirstIfTheCommunicatorConnectedWhenItWasMade) {
  expect_clean({.ranks = 4, .host = GetParam(), .profile = {.connects_at_first_use = false}},
               last_comes_after_first(sum_over_all));
}

TEST_P(Connecting, ATreeNeedsOnlySomeMembers) {
  const Body body = last_comes_after_first(sum_over_all);
  expect_clean({.ranks = 8, .host = GetParam(), .profile = {.algorithms = "Tree"}}, body);
  expect_clean({.ranks = 8, .nodes = 2, .host = GetParam()}, body);
  expect_finding({.ranks = 2, .nodes = 2, .host = GetParam()}, body, FindingKind::deadlock, {0, 1},
                 "is connecting");
  expect_finding({.ranks = 4, .nodes = 2, .host = GetParam(), .profile = {.algorithms = "Ring"}},
                 body, FindingKind::deadlock, {0, 1, 2, 3}, "is connecting");
}

TEST(ConnectingProfile, ComesFromNcclsVariables) {
  for (const char* const name : {"NCCL_RUNTIME_CONNECT", "NCCL_CUMEM_ENABLE"}) {
    setenv(name, "0", 1);
    EXPECT_FALSE(Profile::from_environment().connects_at_first_use);
    unsetenv(name);
  }
  EXPECT_TRUE(Profile::from_environment().connects_at_first_use);
}

Body first_sends_to_second() {
  return last_comes_after_first([](manyrank::Rank& rank) {
    rank.index() == 0 ? send(rank, 1, rank.comm()) : receive(rank, 0, rank.comm());
  });
}

TEST_P(Connecting, EachDirectionConnectsAtItsFirstUse) {
  const auto after_a_message_from = [](int sender) -> Body {
    return [=](manyrank::Rank& rank) {
      sum_over_all(rank);
      const int peer = 1 - rank.index();
      rank.index() == sender ? send(rank, peer, rank.comm()) : receive(rank, peer, rank.comm());
      first_sends_to_second()(rank);
    };
  };
  const Options options{.host = GetParam(), .profile = {.connects_at_first_use = false}};
  expect_finding(options, after_a_message_from(1), FindingKind::deadlock, {0, 1},
                 "is connecting to a peer");
  expect_clean(options, after_a_message_from(0));
}

TEST_P(Connecting, AnAllToAllConnectsEveryPair) {
  expect_clean({.host = GetParam()}, [](manyrank::Rank& rank) {
    ncclAlltoAll(rank.upload<int>({1, 2}), rank.upload<int>({0, 0}), 1, ncclInt, rank.comm(),
                 rank.stream());
    first_sends_to_second()(rank);
  });
}

TEST_P(Connecting, ASendWaitsForTheWholeBatchOfItsPeer) {
  const Body relay = last_comes_after_first([](manyrank::Rank& rank) {
    ncclGroupStart();
    if (rank.index() > 0) receive(rank, rank.index() - 1, rank.comm());
    if (rank.index() < 2) send(rank, rank.index() + 1, rank.comm());
    ncclGroupEnd();
  });
  expect_finding({.ranks = 3, .host = GetParam()}, relay, FindingKind::deadlock, {0, 1, 2},
                 "whole batch");
}

TEST_P(Connecting, AMismatchIsNamedEvenIfTheCallsNeedDifferentConnections) {
  const Body body = [](manyrank::Rank& rank) {
    if (rank.index() == 0) return sum_over_all(rank);
    ncclGather(rank.upload<int>({1}), rank.upload<int>({0, 0, 0}), 1, ncclInt, 0, rank.comm(),
               rank.stream());
  };
  expect_finding({.ranks = 3, .host = GetParam()}, body, FindingKind::collective_mismatch,
                 {0, 1, 2}, "operation of collective 1");
}

TEST_P(Connecting, IsNotBlamedForARankThatHasFinished) {
  const Report report = run_in_test({.host = GetParam()}, [](manyrank::Rank& rank) {
    if (rank.index() == 0) sum_over_all(rank);
  });
  const std::string& message = report.findings.at(0).message;
  EXPECT_TRUE(message.starts_with("rank 0 waits for rank 1, which has finished")) << message;
  EXPECT_EQ(message.find("is connecting"), std::string::npos) << message;
}

TEST_P(Connecting, OneThreadMustGroupTheCallsOfItsDevices) {
  const auto drive = [](bool is_grouped) -> Body {
    return [=](manyrank::Rank& rank) {
      if (rank.index() != 0) return;
      std::array<ncclComm_t, 2> comms{};
      ncclCommInitAll(comms.data(), 2, nullptr);
      if (is_grouped) ncclGroupStart();
      for (const int device : {0, 1}) {
        int* data = nullptr;
        cudaSetDevice(device);
        cudaMalloc(&data, sizeof(int));
        ncclAllReduce(data, data, 1, ncclInt, ncclMax, comms.at(device), nullptr);
      }
      if (is_grouped) ncclGroupEnd();
      for (ncclComm_t comm : comms) ncclCommDestroy(comm);
    };
  };
  expect_finding({.host = GetParam()}, drive(false), FindingKind::deadlock, {0},
                 "between ncclGroupStart and ncclGroupEnd");
  expect_clean({.host = GetParam()}, drive(true));
}

TEST_P(Connecting, ACaptureConnectsToo) {
  const Body capture = last_comes_after_first([](manyrank::Rank& rank) {
    int* const data = rank.upload<int>({1});
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(rank.stream(), cudaStreamCaptureModeRelaxed);
    ncclAllReduce(data, data, 1, ncclInt, ncclSum, rank.comm(), rank.stream());
    cudaStreamEndCapture(rank.stream(), &graph);
  });
  expect_finding({.host = GetParam()}, capture, FindingKind::deadlock, {0, 1}, "is connecting");
}

TEST_P(Connecting, ANonBlockingCommunicatorConnectsInTheBackground) {
  expect_clean({.host = GetParam()}, [](manyrank::Rank& rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = copy_of(rank.comm(), &config);
    ncclResult_t state{};
    last_comes_after_first([&](manyrank::Rank& /*same*/) {
      ncclGroupStart();
      EXPECT_EQ(sum(rank, comm), ncclSuccess);
      EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
      EXPECT_EQ(sum(rank, comm), ncclInvalidArgument);
      ncclCommGetAsyncError(comm, &state);
      EXPECT_EQ(state, rank.index() == 0 ? ncclInProgress : ncclSuccess);
    })(rank);
    while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
    EXPECT_EQ(state, ncclSuccess);
    EXPECT_EQ(sum(rank, comm), ncclInProgress);
  });
}

TEST_P(Connecting, CommunicatorsThatShareConnectionsMayHaveThemAlready) {
  expect_clean({.host = GetParam()}, [](manyrank::Rank& rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    ncclComm_t parent = copy_of(rank.comm(), &config);
    sum(rank, parent);
    ncclComm_t child = copy_of(parent);
    last_comes_after_first([&](manyrank::Rank& /*same*/) { sum(rank, child); })(rank);
  });
}

TEST_P(Connecting, AFailedPeerIsAnErrorAndNoHang) {
  const Options options{.host = GetParam(), .controls = {.faults = "kill:rank=1:at=1"}};
  expect_clean(options, [](manyrank::Rank& rank) {
    sum_over_all(rank);
    if (rank.index() == 1) return;
    send(rank, 1, rank.comm());
    ncclResult_t state{};
    ncclCommGetAsyncError(rank.comm(), &state);
    EXPECT_EQ(state, ncclRemoteError);
    ncclCommAbort(rank.comm());
  });
}

TEST(ConnectingThreads, AnotherThreadCanAbort) {
  const Report report = run_ranks(Host::threads, 2, [](Rank& rank) {
    if (rank.index == 1) return (void)fakecomm::Communicator(rank.context, {"end", 1, 2, 1});
    rank.context.post(sim::CountThread{+1});
    fakecomm::Group group;
    group.add(rank.world, rank.stream, {.op = Op::barrier});
    group.begin_connecting();
    const std::jthread watchdog([&, session = dropin::Caller::current().rank_session] {
      dropin::Caller::current().rank_session = session;
      rank.world.abort();
    });
    EXPECT_THROW(group.launch(), sim::CommunicatorError);
    const fakecomm::Communicator end(rank.context, {"end", 0, 2, 0});
  });
  EXPECT_TRUE(report.findings.empty()) << report.to_text();
}

// Rank 1 ends the communicator only after rank 0 has returned from that.
Body destroy_in_turn(ncclResult_t (*end)(ncclComm_t)) {
  return [=](manyrank::Rank& rank) {
    ncclComm_t gate = nullptr;
    ncclCommSplit(rank.comm(), rank.index() < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &gate, nullptr);
    if (rank.index() == 1) copy_of(gate);
    end(rank.comm());
    if (rank.index() == 0) copy_of(gate);
  };
}

TEST_P(Connecting, BetweenNodesADestroyWaitsForTheRanksOfItsNode) {
  const Options two_nodes{.ranks = 4, .nodes = 2, .host = GetParam()};
  expect_finding(two_nodes, destroy_in_turn(ncclCommDestroy), FindingKind::deadlock, {0, 1},
                 "destroying the communicator");
  expect_clean(two_nodes, destroy_in_turn(ncclCommAbort));
  expect_clean({.ranks = 4, .host = GetParam()}, destroy_in_turn(ncclCommDestroy));
  expect_clean({.ranks = 4, .nodes = 4, .host = GetParam()}, destroy_in_turn(ncclCommDestroy));
  expect_clean({.ranks = 4, .nodes = 2, .host = GetParam(), .profile = {.uses_pxn = false}},
               destroy_in_turn(ncclCommDestroy));
}

TEST_P(Connecting, WithinANodeADestroyWaitsForAConnectedPeer) {
  const Body body = [](manyrank::Rank& rank) {
    sum(rank, rank.comm());
    destroy_in_turn(ncclCommDestroy)(rank);
  };
  expect_finding({.host = GetParam()}, body, FindingKind::deadlock, {0, 1}, "destroying the");
  expect_clean({.ranks = 3, .host = GetParam()}, body);  // rank 0's neighbour may be rank 2 alone
  expect_clean({.host = GetParam(), .profile = {.connects_at_first_use = false}}, body);
}

TEST_P(Connecting, FromNccl232FinalizingIsABarrierOfTheNode) {
  const Options newer{.ranks = 3, .host = GetParam(), .profile = {.version = 23203}};
  expect_finding(newer, destroy_in_turn(ncclCommFinalize), FindingKind::deadlock, {0, 1, 2},
                 "finalizing the");
  expect_clean({.ranks = 3, .host = GetParam()}, destroy_in_turn(ncclCommFinalize));
  expect_clean(newer, [](manyrank::Rank& rank) {
    if (rank.index() == 0) ncclCommFinalize(rank.comm());
    ncclCommDestroy(rank.comm());
  });
}

TEST_P(Connecting, ADestroyEndsWhenThePeerFinalizesAbortsOrExits) {
  const Options two_nodes{.ranks = 4, .nodes = 2, .host = GetParam()};
  for (const auto end : {ncclCommFinalize, ncclCommAbort}) {
    expect_clean(two_nodes, [&](manyrank::Rank& rank) {
      ncclComm_t gate = copy_of(rank.comm());
      rank.index() % 2 == 0 ? ncclCommDestroy(rank.comm()) : end(rank.comm());
      copy_of(gate);
    });
  }
  expect_clean(two_nodes, [](manyrank::Rank& rank) {
    if (rank.index() == 0 || rank.index() == 3) ncclCommDestroy(rank.comm());
  });
}

}  // namespace
}  // namespace manyrank::test
