#pragma once

#include <memory>
#include <vector>

#include "checks/events.h"
#include "engine/job_state.h"
#include "engine/pending_findings.h"

namespace manyrank::sim {

// What a check works with: it reads the job, and adds findings.
struct CheckSetup {
  const JobState& job;
  FindingsByWorld& findings;
};

// An observer of one world, or of a whole job. It overrides the events that it needs.
// docs/extending.md shows how to add one.
class Check {
 public:
  explicit Check(const CheckSetup& setup) : job_(setup.job), findings_(setup.findings) {}
  virtual ~Check() = default;

  virtual void on(const event::Identified& /*event*/) {}
  virtual void on(const event::GroupDeclared& /*event*/) {}
  virtual void on(const event::DeviceUsed& /*event*/) {}
  virtual void on(const event::DeviceClaimed& /*event*/) {}
  virtual void on(const event::TransferSubmitted& /*event*/) {}
  virtual void on(const event::TransferQueued& /*event*/) {}
  virtual void on(const event::CallsMatched& /*event*/) {}
  virtual void on(const event::TransfersMet& /*event*/) {}
  virtual void on(const event::HostWaited& /*event*/) {}
  virtual void on(const event::FileUsed& /*event*/) {}
  virtual void on(const event::TransferFinished& /*event*/) {}
  virtual void on(const event::Overflowed& /*event*/) {}
  virtual void on(const event::FiniteChecked& /*event*/) {}
  virtual void on(const event::HostSignalled& /*event*/) {}
  virtual void on(const event::HostAwaited& /*event*/) {}
  virtual void on(const event::TrailNoted& /*event*/) {}
  virtual void on(const event::SpansAdded& /*event*/) {}
  virtual void on(const event::TrainingNoted& /*event*/) {}
  virtual void on(const event::MemoryNoted& /*event*/) {}
  virtual void on(const event::FaultFired& /*event*/) {}
  virtual void on(const event::Exited& /*event*/) {}
  virtual void on(const event::RequestHandled& /*event*/) {}
  virtual void on(const event::TestFailed& /*event*/) {}
  virtual void on(const event::WorldEnded& /*event*/) {}
  virtual void on(const event::Deciding& /*event*/) {}
  virtual void on(const event::Explaining& /*event*/) {}
  virtual void on(const event::Decided& /*event*/) {}
  virtual void on(const event::Reporting& /*event*/) {}

 protected:
  // Those of the current world.
  [[nodiscard]] PendingFindings& findings() const { return findings_.current(); }

  const JobState& job_;

 private:
  FindingsByWorld& findings_;
};

// The checks of checks.def, which get each event in that order.
class Checks {
 public:
  explicit Checks(const CheckSetup& setup);

  // To the job's checks, and to those of the current world.
  template <typename Event>
  void publish(const Event& event) {
    const auto world = static_cast<std::size_t>(setup_.job.worlds.current());
    if (world >= of_worlds_.size() || of_worlds_[world].empty()) make_checks_of(world);
    for (const auto& check : of_job_) check->on(event);
    for (const auto& check : of_worlds_[world]) check->on(event);
  }

  template <typename Event>
  void publish_to_all(const Event& event) const {
    for (const auto& check : of_job_) check->on(event);
    for (const List& checks : of_worlds_) {
      for (const auto& check : checks) check->on(event);
    }
  }

 private:
  using List = std::vector<std::unique_ptr<Check>>;

  void make_checks_of(std::size_t world);

  CheckSetup setup_;
  List of_job_;
  std::vector<List> of_worlds_;
};

// Each check's file defines its function, which returns null if this job does not need the check.
#define MANYRANK_CHECK(name) std::unique_ptr<Check> make_##name##_check(const CheckSetup& setup);
#define MANYRANK_JOB_CHECK(name) MANYRANK_CHECK(name)
#include "checks/checks.def"
#undef MANYRANK_JOB_CHECK
#undef MANYRANK_CHECK

}  // namespace manyrank::sim
