// Wrong programs, on each kind of rank.

#include <csignal>

#include "hosts.h"

namespace manyrank::test {
namespace {

using sim::FindingKind;

MANYRANK_ON_EACH_BACK_END(Findings);

// `lines` has one entry for each site, in rank order.
void expect_finding(const sim::Report& report, FindingKind kind, const std::vector<int>& ranks,
                    const std::vector<int>& lines, std::string_view words) {
  SCOPED_TRACE(report.to_text());
  ASSERT_EQ(report.findings.size(), 1);
  const sim::Finding& finding = report.findings[0];
  EXPECT_EQ(finding.kind, kind);
  EXPECT_EQ(finding.ranks, ranks);
  std::vector<int> found;
  found.reserve(finding.sites.size());
  for (const sim::RankSite& site : finding.sites) found.push_back(site.site.line);
  EXPECT_EQ(found, lines);
  EXPECT_NE(finding.message.find(words), std::string::npos);
}

TEST_P(Findings, EachPartOfACollectiveMustMatch) {
  using Change = void (*)(Call&);
  const std::vector<std::pair<std::string_view, Change>> changes{
      {"the operation", [](Call& call) { call.op = Op::all_reduce; }},
      {"the type", [](Call& call) { call.type = fakecomm::DataType::int32; }},
      {"the count", [](Call& call) { call.count = call.in[0].count = call.out[0].count = 1; }},
      {"the reduce op", [](Call& call) { call.reduce_op = fakecomm::ReduceOp::max; }},
      {"the root", [](Call& call) { call.peer = 1; }}};
  for (const auto& change : changes) {
    const int line = __LINE__ + 3;
    const sim::Report report = run(3, [&](Rank& rank) {
      const auto data = rank.floats({1, 2});
      Call call = rank.call(Op::reduce, data, data);
      if (rank.index == 1) change.second(call);
      rank.run(call);
      rank.read(data);
    });
    expect_finding(report, FindingKind::collective_mismatch, {0, 1, 2}, {line, line, line},
                   change.first);
    EXPECT_NE(report.to_text().find("ranks 0, 2"), std::string::npos);
    EXPECT_NE(report.to_text().find("odd one"), std::string::npos);
    EXPECT_EQ(report.exit_status(), 3);
  }
}

TEST_P(Findings, AMismatchIsNamedEvenIfAThirdRankNeverComes) {
  const int line = __LINE__ + 3;
  const sim::Report report = run(3, [](Rank& rank) {
    const auto data = rank.floats(Floats(rank.index));
    rank.run(rank.call(Op::all_reduce, data, data));  // rank 0's is empty, so it is dropped
  });
  expect_finding(report, FindingKind::collective_mismatch, {1, 2}, {line, line}, "the count");
}

TEST_P(Findings, ASendAndItsReceiveMustMatch) {
  const int line = __LINE__ + 2;
  const sim::Report report = run(3, [](Rank& rank) {
    if (rank.index == 0) rank.run(rank.call(Op::send, rank.floats({1}), {}, 2));
    if (rank.index == 2) rank.run(rank.call(Op::recv, {}, rank.floats({1, 2}), 0));
  });
  expect_finding(report, FindingKind::p2p_mismatch, {0, 2}, {line, line + 1}, "differ in size");
}

TEST_P(Findings, TwoUngroupedSendsDeadlockEvenBehindATensorOp) {
  const int line = __LINE__ + 4;
  const sim::Report report = run(2, [](Rank& rank) {
    const auto data = rank.floats({1});
    rank.run(rank.call(Op::all_to_all, rank.floats({0, 0}), rank.floats({0, 0})));  // connects
    rank.run(rank.call(Op::send, data, {}, 1 - rank.index));
    rank.run(rank.call(Op::recv, {}, data, 1 - rank.index));
    const sim::Access read{sim::address_of(data.data()), 4, false};
    rank.context.access(rank.stream, "read", {&read, 1});
  });
  expect_finding(report, FindingKind::deadlock, {0, 1}, {line, line}, "can never come");
}

TEST_P(Findings, WaitingForAFinishedRank) {
  const int line = __LINE__ + 4;
  const sim::Report report = run(4, [](Rank& rank) {
    if (rank.index == 2) return;
    const auto data = rank.floats({1});
    rank.run(rank.call(Op::all_reduce, data, data));
    rank.read(data);
  });
  expect_finding(report, FindingKind::deadlock, {0, 1, 2, 3}, {line, line, line},
                 "ranks 0-1, 3 wait for rank 2, which has finished");
}

TEST_P(Findings, ACallThatNobodyWaitsForMustStillBeMatched) {
  const int line = __LINE__ + 2;
  const sim::Report report = run(2, [](Rank& rank) {
    if (rank.index == 0) rank.run(rank.call(Op::send, rank.floats({1}), {}, 1));
  });
  expect_finding(report, FindingKind::deadlock, {0, 1}, {line}, "rank 1, which has finished");
}

TEST_P(Findings, CommunicatorsInOppositeOrderOnOneStream) {
  const int line = __LINE__ + 5;
  const sim::Report report = run(2, [](Rank& rank) {
    const std::vector communicators = rank.two_connected();
    const auto data = rank.floats({1});
    for (const int which : {rank.index, 1 - rank.index}) {
      communicators[which].run(rank.stream, rank.call(Op::all_reduce, data, data));
    }
    rank.read(data);
  });
  expect_finding(report, FindingKind::deadlock, {0, 1}, {line, line}, "can never come");
}

TEST_P(Findings, ACycleThroughATensorOpIsOurLimitAndNoDeadlock) {
  const int line = __LINE__ + 5;
  const sim::Report report = run(2, [](Rank& rank) {
    const std::vector communicators = rank.two_connected();
    for (const int which : {rank.index, 1 - rank.index}) {
      const auto data = rank.floats({1});
      communicators[which].run({rank.index, which}, rank.call(Op::all_reduce, data, data));
      const sim::Access read{sim::address_of(data.data()), 4, false};
      rank.context.access({rank.index, which}, "read", {&read, 1});
    }
  });
  expect_finding(report, FindingKind::unsupported_overlap, {0, 1}, {line, line},
                 "may work on GPUs");
}

TEST_P(Findings, OneRankRevokesAndTheOtherWaitsOn) {
  const int line = __LINE__ + 6;
  const sim::Report report = run(2, [](Rank& rank) {
    const auto data = rank.floats({1});
    if (rank.index == 0) rank.world.revoke();
    if (rank.index == 0) (void)rank.world.split(0, 0);
    // Rank 0's split may not be taken for this call.
    rank.run(rank.call(Op::all_reduce, data, data));
    rank.read(data);
  });
  expect_finding(report, FindingKind::deadlock, {0, 1}, {line}, "can never come");
}

TEST_P(Findings, AFailedRankComesBeforeThoseThatWaitForIt) {
  const sim::Report report = run(3, [](Rank& rank) {
    if (rank.index == 1) throw std::runtime_error("no luck");
    rank.run({.op = Op::barrier});
    rank.context.synchronize(rank.stream);
  });
  expect_finding(report, FindingKind::rank_failed, {1}, {}, "no luck");
  EXPECT_EQ(report.exit_status(), 1);
}

TEST_P(Findings, RunningOutOfMemory) {
  const sim::Report report = run(2, [](Rank& rank) {
    if (rank.index == 1) rank.context.allocate(1, std::size_t{81} << 30U);
  });
  expect_finding(report, FindingKind::out_of_memory, {1}, {}, "81.00 GiB");
}

TEST_P(Findings, HostMemoryIsNoBuffer) {
  const int line = __LINE__ + 3;
  const sim::Report report = run(1, [](Rank& rank) {
    Floats host{1};
    rank.run(rank.call(Op::all_reduce, host, host));
  });
  expect_finding(report, FindingKind::invalid_buffer, {0}, {line}, "not device memory");
}

TEST_P(Findings, InPlaceAllGatherFromTheWrongBlock) {
  const int line = __LINE__ + 3;
  const sim::Report report = run(2, [](Rank& rank) {
    const auto data = rank.floats({1, 2});
    rank.run(rank.call(Op::all_gather, data.first(1), data));
  });
  expect_finding(report, FindingKind::invalid_buffer, {1}, {line}, "overlaps its input");
}

TEST_P(Findings, TwoRanksOnOneDevice) {
  const sim::Report report = run(3, [](Rank& rank) {
    const fakecomm::Communicator crowded(rank.context, {"crowded", rank.index, 3, rank.index / 2});
  });
  expect_finding(report, FindingKind::duplicate_device, {0, 1}, {}, "device 0 of node 0");
}

TEST_P(Findings, MembersDisagreeOnTheSize) {
  const sim::Report report = run(2, [](Rank& rank) {
    const fakecomm::Communicator odd(rank.context, {"odd", rank.index, 2 + rank.index, rank.index});
  });
  expect_finding(report, FindingKind::group_mismatch, {0, 1}, {}, "member 1 of 3");
}

#ifndef __SANITIZE_THREAD__
TEST(ProcessFindings, AKilledRank) {
  const sim::Report report = run_ranks(Host::processes, 3, [](Rank& rank) {
    if (rank.index == 2) (void)std::raise(SIGKILL);
    rank.run({.op = Op::barrier});
    rank.context.synchronize(rank.stream);
  });
  expect_finding(report, FindingKind::rank_failed, {2}, {}, "killed by SIGKILL");
}
#endif

}  // namespace
}  // namespace manyrank::test
