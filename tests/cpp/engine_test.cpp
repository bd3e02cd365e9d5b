// The engine as a plain state machine: no threads, so every order of events can be spelled out.

#include "manyrank/sim/engine.h"

#include <gtest/gtest.h>

namespace manyrank::sim {
namespace {

constexpr ContextId kA{0};
constexpr ContextId kB{1};
constexpr ContextId kC{2};

// Starts transfers and never finishes them. Each needs a call from context kB.
class IdleFabric final : public Fabric {
 public:
  explicit IdleFabric(std::vector<Ticket>& started) : started_(started) {}

  void start(Engine& /*engine*/, TransferId transfer, const Submit& /*request*/) override {
    started_.push_back(transfer.ticket);
  }
  void cancel(TransferId /*transfer*/) override {}
  [[nodiscard]] std::vector<StuckCall> explain(const Engine& /*engine*/,
                                               TransferId /*transfer*/) const override {
    return {{"call", {}, {{1, kB}}}};
  }
  [[nodiscard]] std::optional<Finding> diagnose(const Engine& /*engine*/) const override {
    return std::nullopt;
  }

 private:
  std::vector<Ticket>& started_;
};

class EngineTest : public testing::Test {
 protected:
  // Rank A waits for B, which has finished.
  void strand_a(bool bystanders = false) {
    engine.handle(kB, Exit{});
    engine.handle(kA, Submit{Ticket{1}});
    engine.handle(kA, Await{.tickets = {Ticket{1}}, .bystanders = bystanders});
  }
  [[nodiscard]] std::vector<FindingKind> kinds() const {
    std::vector<FindingKind> all;
    for (const Finding& finding : engine.report().findings) all.push_back(finding.kind);
    return all;
  }

  std::vector<Ticket> started;
  Engine engine{std::make_unique<IdleFabric>(started), 3};
};

TEST_F(EngineTest, TransfersStartAfterTheirDependenciesAndTheirLane) {
  engine.handle(kA, Submit{Ticket{1}, {}, {LaneId{1}}});
  engine.handle(kA, Submit{Ticket{2}, {}, {LaneId{1}}});
  engine.handle(kA, Submit{Ticket{3}, {Ticket{2}}, {LaneId{2}}});
  engine.handle(kA, Submit{Ticket{4}, {}, {LaneId{3}}});
  EXPECT_EQ(started, (std::vector{Ticket{1}, Ticket{4}}));

  engine.finish({kA, Ticket{1}});
  engine.handle(kA, Await{WaitId{7}, {Ticket{1}}});
  EXPECT_EQ(started, (std::vector{Ticket{1}, Ticket{4}, Ticket{2}}));
  const auto replies = engine.take_replies();
  ASSERT_EQ(replies.size(), 1);
  EXPECT_EQ(replies[0].second.id, WaitId{7});
  EXPECT_EQ(replies[0].second.finished.at(0).ticket, Ticket{1});
}

TEST_F(EngineTest, ADeadlockWaitsForTheLastRunningRank) {
  strand_a();
  EXPECT_FALSE(engine.aborted());
  engine.handle(kC, Exit{});
  EXPECT_EQ(kinds(), std::vector{FindingKind::deadlock});
  EXPECT_TRUE(engine.take_replies().at(0).second.abort_reason.starts_with("deadlock: "));
}

TEST_F(EngineTest, SettlingReportsItWhileAnotherRankStillRuns) {
  strand_a();
  engine.settle();
  EXPECT_EQ(kinds(), std::vector{FindingKind::deadlock});
}

TEST_F(EngineTest, IdleThreadsDelayTheVerdict) {
  engine.handle(kC, Exit{});
  strand_a(/*bystanders=*/true);
  EXPECT_FALSE(engine.aborted());
  engine.settle();
  EXPECT_EQ(kinds(), std::vector{FindingKind::deadlock});
}

TEST_F(EngineTest, ARankWithAnotherActiveThreadIsLeftToTheWatchdog) {
  engine.handle(kC, Exit{});
  engine.handle(kB, CountThread{+1});
  for (const ContextId id : {kA, kB}) {
    engine.handle(id, Submit{Ticket{1}});
    engine.handle(id, Await{.tickets = {Ticket{1}}});
  }
  engine.settle();
  EXPECT_FALSE(engine.aborted());
  engine.declare_stall(600);
  EXPECT_EQ(kinds(), std::vector{FindingKind::stall});
}

TEST_F(EngineTest, RanksThatOnlyComputeNeverStall) {
  engine.declare_stall(600);
  EXPECT_FALSE(engine.aborted());
}

TEST_F(EngineTest, AKilledRankOutranksAnEarlierException) {
  engine.handle(kA, Fail{.error = "connection reset"});
  engine.handle(kB, Exit{Exit::Cause::signal, 9});
  ASSERT_EQ(engine.report().findings.size(), 2);
  EXPECT_EQ(engine.report().findings[0].ranks, std::vector{1});
}

TEST_F(EngineTest, ARankIsInOneStateAtATime) {
  engine = Engine(std::make_unique<IdleFabric>(started), 4, Controls());
  strand_a();
  engine.handle(kC, Fail{.error = "no such file"});
  EXPECT_EQ(engine.state_of(kA), RankState::held);
  EXPECT_EQ(engine.state_of(kB), RankState::finished);
  EXPECT_EQ(engine.state_of(kC), RankState::halted);
  EXPECT_EQ(engine.state_of(ContextId{3}), RankState::running);

  const ContextState& a = engine.context(kA);
  EXPECT_TRUE(a.seated && !a.running && !a.has_free_thread() && a.transfers.at(Ticket{1}).started);
  EXPECT_TRUE(engine.context(kB).finished);
  EXPECT_TRUE(engine.context(kC).halted);
  EXPECT_EQ(&engine.context(kA).transfers.at(Ticket{1}),
            &engine.context(kA).transfers.at(Ticket{1}));
  engine.handle(kA, Exit{});
  EXPECT_TRUE(a.finished);
}

TEST_F(EngineTest, SourceLinesComeFromTheHostAndOnlyForAFinding) {
  int questions = 0;
  const auto source_line = [&](const Site& site) {
    ++questions;
    return Site{"train.cpp", static_cast<int>(site.code_offset)};
  };
  engine = Engine(std::make_unique<IdleFabric>(started), 2, {}, {source_line});
  engine.handle(kA, DefineSite{{"no-such-binary", 0, 41}});
  engine.handle(kA, UseDevice{.site = SiteId{1}});
  engine.handle(kA, Submit{.ticket = Ticket{1}, .site = SiteId{1}});
  EXPECT_EQ(questions, 0);
  engine.handle(kA, Exit{.number = 1});
  EXPECT_EQ(engine.report().findings.at(0).sites, (std::vector<RankSite>{{0, {"train.cpp", 41}}}));
}

TEST_F(EngineTest, AProcessThatIsNoRankMayDie) {
  engine.handle(engine.add_context(), Exit{Exit::Cause::vanished});
  EXPECT_FALSE(engine.aborted());
}

}  // namespace
}  // namespace manyrank::sim
