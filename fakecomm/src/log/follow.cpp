#include "log/follow.h"

#include <fmt/format.h>

#include <algorithm>

#include "log/find_cuts.h"
#include "orders/algorithms.h"
#include "orders/segments.h"

namespace manyrank::fakecomm {
namespace {

using PlannedGroup = std::vector<PlannedCall>;

constexpr const char* kAmbiguous =
    "the log has several orders for this size; COLL in NCCL_DEBUG_SUBSYS says which call took "
    "which";

// Empty if there is none.
std::string obstacle_in(const NcclLog& log) {
  if ((log.version != 0 && !is_known_version(log.version)) || log.has_older_choices) {
    return fmt::format("the log is of {}, and manyrank knows how NCCL {} cuts a call",
                       log.version != 0 ? "NCCL " + name_of_version(log.version) : "an older NCCL",
                       kKnownVersions);
  }
  if (log.communicators.empty() && !log.has_choices) {
    return "the log has no communicator and no choice of an algorithm; INIT and TUNING in "
           "NCCL_DEBUG_SUBSYS supply them";
  }
  if (log.communicators.empty()) {
    return "the log has no communicator; INIT in NCCL_DEBUG_SUBSYS supplies them";
  }
  if (!log.has_choices) {
    return "the log has no choice of an algorithm; TUNING in NCCL_DEBUG_SUBSYS supplies them, in "
           "the output of rank 0";
  }
  return "";
}

// Plans one group by each logged communicator that may be the caller's.
class Follower {
 public:
  Follower(const NcclLog& log, const Profile& profile, std::span<const Call> calls)
      : log_(log), profile_(profile), calls_(calls) {}

  [[nodiscard]] PlannedGroup follow(std::span<const int> job_ranks) const {
    std::string obstacle =
        "the log has no communicator of these ranks; it needs the output of all ranks, with INIT "
        "in NCCL_DEBUG_SUBSYS";
    PlannedGroup result;
    const auto [candidates, assumption] = candidates_for(job_ranks);
    for (const LoggedCommunicator* const candidate : candidates) {
      const LoggedCommunicator& logged = *candidate;
      const std::vector<Tuning> tunings = tunings_of(logged);
      const FoundCuts found = find_cuts(logged, calls_, tunings, log_.has_tuner);
      if (found.outcome == FoundCuts::Outcome::several_fit) return all_with(kAmbiguous);
      if (found.outcome == FoundCuts::Outcome::one) {
        merge(result, plan(logged, found, tunings.front()));
      } else {
        obstacle = why_not_found(found.outcome);
      }
    }
    if (result.empty()) return all_with(obstacle);
    for (PlannedCall& planned : result) {
      if (assumption != nullptr) planned.assumptions.insert(assumption);
    }
    return result;
  }

 private:
  // The logged communicators that may have these ranks, and what is assumed unless they surely do.
  [[nodiscard]] std::pair<std::vector<const LoggedCommunicator*>, const char*> candidates_for(
      std::span<const int> job_ranks) const {
    const LoggedCommunicator& largest = log_.communicators.front();
    const bool by_size =
        std::ranges::max(job_ranks) >= largest.ranks || std::ranges::max(largest.job_ranks) == -1;
    const auto may_be = [](int logged, int own) { return logged == -1 || logged == own; };
    std::vector<const LoggedCommunicator*> exact;
    std::vector<const LoggedCommunicator*> possible;
    for (const LoggedCommunicator& logged : log_.communicators) {
      if (logged.ranks != std::ssize(job_ranks) || !logged.has_first_rank || logged.channels == 0) {
        continue;
      }
      if (std::ranges::equal(logged.job_ranks, job_ranks)) exact.push_back(&logged);
      if (by_size || std::ranges::equal(logged.job_ranks, job_ranks, may_be)) {
        possible.push_back(&logged);
      }
    }
    if (!exact.empty()) return {exact, nullptr};
    return {possible, by_size ? "that communicators of one size are alike, since the log has no "
                                "communicator of all ranks to say who is who"
                              : "that the logged communicator has these ranks; the output of all "
                                "ranks tells"};
  }

  [[nodiscard]] PlannedGroup all_with(const std::string& obstacle) const {
    return PlannedGroup(calls_.size(), {.obstacle = obstacle});
  }

  [[nodiscard]] std::string why_not_found(FoundCuts::Outcome outcome) const {
    if (outcome == FoundCuts::Outcome::none_fits) {
      return "the log has this size only on other channels, as from another group of calls";
    }
    return calls_.size() == 1 ? "the log has no such call on this communicator"
                              : "the log has no such group of calls on this communicator";
  }

  // NCCL 2.32 does not log its threads, and a ring over slow PCIe has half as many.
  [[nodiscard]] std::vector<Tuning> tunings_of(const LoggedCommunicator& logged) const {
    const LoggedVariables& variables = logged.variables;
    Tuning tuning(
        {.channels = logged.channels,
         .buffer_bytes = variables.are_shown ? Profile().buffer_bytes : profile_.buffer_bytes,
         .version = log_.version != 0 ? log_.version : profile_.version,
         .architecture = profile_.architecture},
        logged.ranks);
    for (std::size_t protocol = 0; protocol < tuning.buffer_bytes.size(); ++protocol) {
      const std::uint64_t bytes = variables.buffer_bytes.at(protocol);
      if (bytes != 0) tuning.buffer_bytes.at(protocol) = bytes;
    }
    for (const auto& [method, count] : logged.threads) tuning.threads[method] = count;
    for (const auto& [method, bytes] : logged.thread_thresholds) {
      tuning.thread_thresholds[method] = bytes;
    }
    std::vector<Tuning> tunings{tuning};
    if (const Method ring{Algorithm::ring, Protocol::simple}; !logged.threads.contains(ring)) {
      tunings.emplace_back(tuning).threads[ring] /= 2;
    }
    return tunings;
  }

  [[nodiscard]] PlannedGroup plan(const LoggedCommunicator& logged, const FoundCuts& found,
                                  const Tuning& tuning) const {
    PlannedGroup group;
    for (const Cut& cut : found.cuts) {
      const Call& call = calls_[group.size()];
      if (std::string obstacle = obstacle_to(call, cut, logged, tuning); !obstacle.empty()) {
        group.push_back({.obstacle = std::move(obstacle)});
        continue;
      }
      PlannedCall& planned = group.emplace_back(plan_for_cut(call, cut, tuning));
      if (planned.algorithm == Algorithm::ring) planned.plan.rings = logged.rings;
      if (planned.algorithm == Algorithm::tree) planned.plan.trees = logged.trees;
      planned.assumptions = assumptions_for(call, cut.method, logged, tuning);
      if (found.may_be_of_another) {
        planned.assumptions.insert(
            "that the logged job made them on this communicator; COLL in NCCL_DEBUG_SUBSYS tells");
      }
    }
    return group;
  }

  static std::string obstacle_to(const Call& call, const Cut& cut, const LoggedCommunicator& logged,
                                 const Tuning& tuning) {
    const auto [algorithm, protocol] = cut.method;
    for (int channel = cut.first_channel; channel <= cut.last_channel(); ++channel) {
      if (algorithm == Algorithm::ring && logged.rings[channel].empty()) {
        return "the log lacks a whole ring; GRAPH in NCCL_DEBUG_SUBSYS supplies long ones, in the "
               "output of all ranks";
      }
      if (algorithm == Algorithm::tree && logged.trees[channel].children.empty()) {
        if (channel >= logged.first_cut_tree) {
          return fmt::format(
              "NCCL has cut its line of trees at 1,023 bytes, which hold {0} channels; "
              "NCCL_MAX_NCHANNELS={0} on the cluster avoids that",
              logged.first_cut_tree);
        }
        return "the log lacks a whole tree; INIT in NCCL_DEBUG_SUBSYS supplies them, in the output "
               "of all ranks, which NCCL_DEBUG_FILE keeps apart";
      }
    }
    if (algorithm == Algorithm::pat && logged.nodes != logged.ranks) {
      return "manyrank knows PAT's order only for one rank on each node";
    }
    if (is_scaled(call) && fusion_of(call.type, protocol, tuning.architecture) == Fusion::unknown) {
      return "manyrank does not know which float32 products LL128 fuses from sm_100 on";
    }
    if (std::ranges::min(tuning.buffer_bytes) < 16384) {
      return "the log sets a buffer of less than 16384 bytes";
    }
    return "";
  }

  [[nodiscard]] std::set<std::string> assumptions_for(const Call& call, Method method,
                                                      const LoggedCommunicator& logged,
                                                      const Tuning& tuning) const {
    const auto [algorithm, protocol] = method;
    std::set<std::string> assumed;
    if (log_.version == 0) {
      assumed.insert(fmt::format("NCCL {}, since the log has no version; --nccl-version sets it",
                                 name_of_version(tuning.version)));
    }
    const bool has_loops = call.op == Op::all_reduce && algorithm == Algorithm::ring;
    if (!logged.variables.are_shown && (has_loops || algorithm == Algorithm::pat)) {
      assumed.insert(
          "this job's buffer sizes, since the log shows no variable; ENV in NCCL_DEBUG_SUBSYS "
          "supplies NCCL_BUFFSIZE if it is set");
    }
    if (is_scaled(call) &&
        fusion_of(call.type, protocol, 80) != fusion_of(call.type, protocol, 100)) {
      assumed.insert(fmt::format("sm_{}, since a log does not name its GPU; --arch sets it",
                                 tuning.architecture));
    }
    if (algorithm == Algorithm::pat && tuning.version >= kNewPatVersion) {
      assumed.insert("that PAT adds as it does in the source of NCCL 2.30");
    }
    return assumed;
  }

  // Communicators that cannot be told apart must agree.
  static void merge(PlannedGroup& result, PlannedGroup other) {
    if (result.empty()) return result.swap(other);
    for (std::size_t index = 0; index < result.size(); ++index) {
      PlannedCall& planned = result[index];
      planned.assumptions.merge(other[index].assumptions);
      if (planned.plan.segments.empty() || planned.plan == other[index].plan) continue;
      planned = other[index].plan.segments.empty()
                    ? std::move(other[index])
                    : PlannedCall{.obstacle =
                                      "several communicators of the log may be this one, "
                                      "and their orders differ"};
    }
  }

  const NcclLog& log_;
  const Profile& profile_;
  std::span<const Call> calls_;
};

}  // namespace

std::vector<PlannedCall> follow_log(const Profile& profile, std::span<const Call> calls,
                                    std::span<const int> job_ranks) {
  std::shared_ptr<const NcclLog> log;
  std::string obstacle = "--order asks for an order that is not NCCL's";
  try {
    if (profile.order == Order::nccl) {
      log = recall_nccl_log(profile.like);
      obstacle = obstacle_in(*log);
    }
  } catch (const std::invalid_argument& error) {  // the program has set the variable itself
    obstacle = error.what();
  }
  if (!obstacle.empty()) return PlannedGroup(calls.size(), {.obstacle = obstacle});
  return Follower(*log, profile, calls).follow(job_ranks);
}

}  // namespace manyrank::fakecomm
