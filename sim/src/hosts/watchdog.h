#pragma once

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <vector>

#include "hosts/job_processes.h"
#include "hosts/program_clock.h"
#include "manyrank/sim/engine.h"
#include "manyrank/sim/os.h"
#include "os/stacks.h"

namespace manyrank::sim {

// A host's clock: tells the engine when the job has been quiet for a while, or for too long.
class Watchdog {
 public:
  static constexpr double kSettleSeconds = 5;
  // A look for deadlocks costs more with each context, so large jobs that are busy get fewer.
  static constexpr double kSecondsPerContext = 0.01;
  // What the other ranks get to reach an error that one has made.
  static constexpr double kGatherSeconds = 2;
  // In a serial job, a rank that has hardly used the CPU for this long is taken to be waiting.
  static constexpr double kIdleSeconds = 0.5;
  static constexpr double kIdleShare = 0.05;

  // How many timeouts a job gets that uses the CPU, and has no NCCL call unfinished. With the
  // default, that is the 30 minutes that Gloo waits.
  static constexpr double kTimeoutsForWork = 3;

  // Whether a job can stall while no NCCL call is unfinished.
  enum class IdleStalls : std::uint8_t { never, unless_working, always };

  // Asks a thread for its stack, and returns what it writes.
  using ReadStack = std::function<std::string(ContextId, OfferStack)>;

  // With `stall_seconds` of 0, no wait is too long.
  Watchdog(double stall_seconds, IdleStalls idle_stalls, ReadStack read_stack,
           ProgramClock::ReadActivity read_activity = {})
      : stall_seconds_(stall_seconds),
        idle_stalls_(idle_stalls),
        read_stack_(std::move(read_stack)),
        program_clock_(std::move(read_activity)) {}

  // Asking what has finished is no progress: a rank that polls forever must still be reported.
  static bool is_progress(const Request& request) {
    const auto* wait = std::get_if<Await>(&request);
    if (wait != nullptr) return !wait->tickets.empty();
    return !is_one_of<AddSpans, NoteTrail, NoteWork, UseStore>(request);
  }

  void start() { last_progress_ = last_change_ = last_look_ = os::coarse_seconds(); }

  // A suite that goes from test to test has not stalled, whatever its idle ranks do.
  void note_test() {
    last_progress_ = os::coarse_seconds();
    meter_.reset();
  }

  // Call before the engine gets the request.
  void hear(ContextId id, const Request& request) {
    if (std::holds_alternative<UseFile>(request)) return;  // it may be polling for a file
    if (const auto* offer = std::get_if<OfferStack>(&request)) offers_[id] = *offer;
    idle_.reset();
    if (std::holds_alternative<NoteWork>(request)) last_tensor_op_ = os::coarse_seconds();
    if (!is_progress(request)) return;
    if (std::holds_alternative<Await>(request)) program_clock_.note_wait(id);
    last_change_ = os::coarse_seconds();
    // A thread that only wakes up now and then must not keep a hang from being reported.
    if (!std::holds_alternative<CountThread>(request)) {
      last_progress_ = last_change_;
      meter_.reset();
    }
    if (const auto* wait = std::get_if<Await>(&request);
        wait != nullptr && wait->hold == Hold::open_ended) {
      in_open_waits_.insert(id);
    } else if (std::holds_alternative<Cancel>(request)) {
      in_open_waits_.erase(id);
    }
    settled_ = false;
    const auto index = static_cast<std::size_t>(id);
    if (index >= is_active_.size()) is_active_.resize(index + 1);
    is_active_[index] = true;
  }

  void check(Engine& engine) {
    const double now = os::coarse_seconds();
    if (engine.aborted()) return;
    program_clock_.check(engine, now);
    if (engine.is_paused()) {
      errors_seen_at_.clear();
      last_progress_ = last_change_ = last_look_ = now;
      return;
    }
    // The time runs from here, since the request with the error may itself have been slow.
    for (const WorldId world : engine.suspect_worlds()) {
      const double since = errors_seen_at_.try_emplace(world, now).first->second;
      if (now - since >= kGatherSeconds) engine.decide(world);
    }
    watch_turn(engine, now);
    look_at_quiet_contexts(engine, now);
    const double quiet = now - last_progress_;
    const bool stalled = stall_seconds_ > 0 && quiet >= stall_seconds_;
    if ((stalled || now - last_change_ >= kSettleSeconds) && !std::exchange(settled_, true)) {
      settle(engine, {});
    }
    const bool stalls_idle = stall_seconds_ > 0 && stalls_while_idle(engine, now);
    if (!stalled || engine.aborted()) return;
    if (!engine.declare_stall(stall_seconds_, stalls_idle)) return;
    for (const WorldId world : engine.stalled_worlds()) add_stacks(engine, world);
    start();
    meter_.reset();
  }

 private:
  template <typename... Kinds>
  static bool is_one_of(const Request& request) {
    return (std::holds_alternative<Kinds>(request) || ...);
  }

  // The offers of a world's ranks that have not finished, by rank. The command's world takes those
  // of all. A process that is expected to join stands for its rank until it does.
  [[nodiscard]] std::map<int, ContextId> stack_givers(const Engine& engine,
                                                      WorldId world = {}) const {
    std::map<int, ContextId> givers;
    std::set<int> joined;
    for (const auto& [id, offer] : offers_) {
      if (engine.rank_of(id) < 0) continue;
      joined.insert(offer.process);
      const bool is_asked = world == WorldId{} || world == engine.world_of(id);
      if (is_asked && engine.state_of(id) != RankState::finished) givers[engine.rank_of(id)] = id;
    }
    for (const auto& [id, offer] : offers_ | std::views::reverse) {
      if (offer.expected_rank < 0 || joined.contains(offer.process)) continue;
      if (engine.state_of(id) != RankState::finished) givers.try_emplace(offer.expected_rank, id);
    }
    return givers;
  }

  // The processes of the ranks that have joined and not finished.
  [[nodiscard]] std::set<int> rank_processes(const Engine& engine) const {
    std::set<int> processes;
    for (const auto& [id, offer] : offers_) {
      if (engine.rank_of(id) >= 0 && engine.state_of(id) != RankState::finished) {
        processes.insert(offer.process);
      }
    }
    return processes;
  }

  // A process that is no rank may end an open wait, and may have done so just before it exited.
  void settle(Engine& engine, std::set<ContextId> active) {
    const bool has_helpers =
        !in_open_waits_.empty() && has_helper_processes(rank_processes(engine));
    if (std::exchange(had_helpers_, has_helpers) || has_helpers) {
      active.insert(in_open_waits_.begin(), in_open_waits_.end());
    }
    active.empty() ? engine.settle() : engine.settle(active);
  }

  // Call at each look at the clock, since work is measured over the second half of a timeout.
  bool stalls_while_idle(const Engine& engine, double now) {
    if (idle_stalls_ != IdleStalls::unless_working) return idle_stalls_ == IdleStalls::always;
    if (now - last_progress_ < stall_seconds_ / 2) return false;
    // A host that is itself a rank may be a notebook, which waits for its user.
    if (stack_givers(engine).empty() || rank_processes(engine).contains(getpid())) return false;
    if (meter_.is_started() && now < next_reading_) return false;
    const bool has_reading = meter_.is_started();
    const bool works = has_reading && meter_.has_seen_work(now);
    const bool has_time_left =
        now - std::max(last_progress_, last_tensor_op_) < kTimeoutsForWork * stall_seconds_;
    if (has_reading && !(works && has_time_left)) return true;
    meter_.start(now);
    next_reading_ = now + stall_seconds_ / 2;
    return false;
  }

  // Some ranks may be deadlocked while others keep the job from ever being quiet.
  void look_at_quiet_contexts(Engine& engine, double now) {
    const double interval = kSecondsPerContext * static_cast<double>(engine.context_count());
    if (now - last_look_ < std::max(kSettleSeconds, interval)) return;
    last_look_ = now;
    std::set<ContextId> active;
    bool is_one_held = false;
    for (std::size_t index = 0; index < is_active_.size(); ++index) {
      const auto id = static_cast<ContextId>(index);
      if (is_active_[index]) active.insert(id);
      is_one_held |= !is_active_[index] && engine.state_of(id) != RankState::running &&
                     engine.rank_of(id) >= 0;
    }
    is_active_.assign(is_active_.size(), false);
    if (is_one_held && (!active.empty() || had_helpers_)) settle(engine, active);
  }

  void watch_turn(Engine& engine, double now) {
    const std::optional<ContextId> turn = engine.turn();
    if (!turn || !offers_.contains(*turn) || (idle_ && now - idle_->first < kIdleSeconds)) return;
    const double used = os::process_cpu_seconds(offers_[*turn].process);
    if (idle_ && used - idle_->second < kIdleShare * kIdleSeconds) {
      idle_.reset();
      return engine.lend_turn();
    }
    idle_ = {now, used};
  }

  void add_stacks(Engine& engine, WorldId world) const {
    std::map<int, std::string> stacks;
    for (const auto& [rank, id] : stack_givers(engine, world))
      stacks[rank] = read_stack_(id, offers_.at(id));
    engine.add_stacks(describe_stacks(stacks), world);
  }

  double stall_seconds_;
  IdleStalls idle_stalls_;
  ReadStack read_stack_;
  ProgramClock program_clock_;
  std::map<ContextId, OfferStack> offers_;
  double last_progress_ = os::coarse_seconds();
  double last_change_ = last_progress_;  // of what a proof rests on
  double last_tensor_op_ = 0;
  CpuMeter meter_;
  double next_reading_ = 0;
  std::set<ContextId> in_open_waits_;
  bool had_helpers_ = false;  // at the last look
  std::map<WorldId, double> errors_seen_at_;
  std::optional<std::pair<double, double>> idle_;  // since when, and the CPU time then
  bool settled_ = false;
  double last_look_ = os::coarse_seconds();
  std::vector<bool> is_active_;  // by context, since the last look
};

}  // namespace manyrank::sim
