// What hosts make of faults that are not the program's, and of ranks that never go quiet.

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "hosts.h"
#include "manyrank/sim/job_server.h"
#include "manyrank/sim/local_job.h"

namespace manyrank {
namespace {

class BrokenFabric final : public sim::Fabric {
 public:
  void start(sim::Engine& /*engine*/, sim::TransferId /*transfer*/,
             const sim::Submit& /*request*/) override {
    throw std::out_of_range("a planted bug");
  }
  void cancel(sim::TransferId /*transfer*/) override {}
  [[nodiscard]] std::vector<sim::StuckCall> explain(const sim::Engine& /*engine*/,
                                                    sim::TransferId /*transfer*/) const override {
    return {};
  }
  [[nodiscard]] std::optional<Finding> diagnose(const sim::Engine& /*engine*/) const override {
    return std::nullopt;
  }
};

void make_a_call(sim::Membership membership) {
  sim::Context context(std::move(membership), std::make_shared<sim::Embedding>());
  sim::run_rank(context, 0, [](sim::Context& own, int) { own.exchange({own.new_lane()}, {}, {}); });
}

TEST(HostFailures, ABugOfTheEngineIsAnInternalError) {
  sim::LocalJob local({}, std::make_unique<BrokenFabric>(), 0);
  make_a_call(local.join(0));
  sim::JobServer server({.seats = 1}, std::make_unique<BrokenFabric>());
  server.start();
  make_a_call(sim::join_job(server.address(), 0, 0));
  for (const Report& report : {local.report(), server.stop()}) {
    ASSERT_EQ(report.findings.size(), 1);
    EXPECT_EQ(report.findings[0].kind, FindingKind::internal_error);
    EXPECT_NE(report.findings[0].message.find("a planted bug"), std::string::npos);
  }
}

// Answers a withdrawn wait only at the third try, with the news that ticket 1 has finished.
class SlowLink final : public sim::Link {
 public:
  void post(sim::Request /*request*/) override {}
  std::optional<sim::Reply> collect(sim::WaitId id) override {
    if (id != sim::WaitId{1}) return sim::Reply{id};
    if (++tries_ < 3) return std::nullopt;
    return sim::Reply{id, {{sim::Ticket{1}}}};
  }

 private:
  int tries_ = 0;
};

class InterruptedOnce final : public sim::Embedding {
 public:
  void block(const std::function<bool()>& attempt) override {
    if (!std::exchange(was_interrupted_, true)) throw std::domain_error("interrupted");
    Embedding::block(attempt);
  }

 private:
  bool was_interrupted_ = false;
};

TEST(HostFailures, ALateReplyToAnInterruptedWaitIsNotLost) {
  sim::LocalJob job({}, std::make_unique<BrokenFabric>(), 0);
  sim::Membership membership = job.join(0);
  membership.link = std::make_unique<SlowLink>();
  sim::Context context(std::move(membership), std::make_shared<InterruptedOnce>());
  const sim::Ticket ticket = context.begin_exchange({}, {}, {});
  EXPECT_THROW(context.end_exchange(ticket, {}), std::domain_error);
  EXPECT_TRUE(context.is_finished(ticket));
}

#ifndef __SANITIZE_THREAD__  // it cannot follow a fork
TEST(HostFailures, ACrashCountsEvenIfItsStatusIsLost) {
  const auto before = std::signal(SIGCHLD, SIG_IGN);
  const Report clean = run({.host = Host::processes}, [](Rank& /*rank*/) {});
  const Report crashed = run({.host = Host::processes}, [](Rank& rank) {
    if (rank.index() == 1) (void)std::raise(SIGKILL);
  });
  (void)std::signal(SIGCHLD, before);
  EXPECT_TRUE(clean.findings.empty()) << clean.to_text();
  ASSERT_EQ(crashed.findings.size(), 1);
  EXPECT_EQ(crashed.findings[0].kind, FindingKind::rank_failed);
  EXPECT_EQ(crashed.findings[0].ranks, std::vector{1});
}
#endif

TEST(HostFailures, ADeadlockIsFoundWhileOtherRanksKeepCalling) {
  const Report report = run({.ranks = 4}, [](Rank& rank) {
    ncclComm_t pair = nullptr;
    ncclCommSplit(rank.comm(), rank.index() / 2, 0, &pair, nullptr);
    int* const data = rank.upload<int>({0});
    if (rank.index() < 2) ncclRecv(data, 1, ncclInt, 1 - rank.index(), pair, rank.stream());
    for (;;) {  // until the finding unwinds the rank
      rank.synchronize();
      ncclAllReduce(data, data, 1, ncclInt, ncclSum, pair, rank.stream());
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].kind, FindingKind::deadlock);
  EXPECT_EQ(report.findings[0].ranks, (std::vector{0, 1}));
}

TEST(HostFailures, TwoContextsOnOneDeviceStayWithinItsCap) {
  constexpr std::size_t kBlock = sim::Heap::kGranule;
  const auto heap = std::make_shared<sim::Heap>(sim::os::Mapping({}, 1U << 20U), 0);
  std::array<std::atomic<std::int64_t>, 1> ledger{};
  std::atomic<int> excesses = 0;
  const auto contend = [&] {
    sim::DeviceMemory memory(heap, {.device_memory = kBlock}, ledger);
    for (int attempt = 0; attempt < 20000; ++attempt) {
      std::byte* const block = memory.reserve(0, kBlock);
      try {
        memory.charge(block, 0);
        excesses += ledger[0] > static_cast<std::int64_t>(kBlock) ? 1 : 0;
      } catch (const sim::OutOfMemory&) {  // NOLINT(bugprone-empty-catch): the other one has it
      }
      memory.release(memory.retire(block));
    }
  };
  {
    const std::jthread one(contend);
    const std::jthread other(contend);
  }
  EXPECT_EQ(excesses, 0);
  EXPECT_EQ(ledger[0], 0);
}

}  // namespace
}  // namespace manyrank
