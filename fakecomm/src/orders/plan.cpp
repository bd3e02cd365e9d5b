#include "manyrank/fakecomm/plan.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "log/follow.h"
#include "orders/segments.h"
#include "orders/trees.h"

namespace manyrank::fakecomm {
namespace {

using std::uint64_t;

std::vector<std::vector<int>> make_rings(const Profile& profile, int ranks, uint64_t sequence) {
  std::vector<int> ring(ranks);
  std::iota(ring.begin(), ring.end(), 0);
  if (profile.order == Order::shuffled) {
    // Not std::shuffle, whose draws differ between standard libraries.
    std::seed_seq seeds{profile.seed, profile.seed >> 32U, sequence};
    std::mt19937_64 random(seeds);
    for (int i = ranks - 1; i > 0; --i) std::swap(ring[i], ring[random() % (i + 1)]);
    return {ring};
  }
  if (profile.rings.empty() || std::ssize(profile.rings.front()) != ranks) return {ring};
  std::vector<std::vector<int>> rings = profile.rings;
  for (std::vector<int>& given : rings) std::ranges::rotate(given, std::ranges::find(given, 0));
  return rings;
}

std::vector<PlannedCall> plan_by_settings(const Profile& profile, std::span<const Call> calls,
                                          std::span<const int> nodes, uint64_t sequence) {
  const auto ranks = static_cast<int>(nodes.size());
  std::vector<PlannedCall> group;
  group.reserve(calls.size());
  if (ranks == 1 || profile.order == Order::exact) {
    for (const Call& call : calls) {
      group.push_back({.plan = {.segments = {{0, call.count}}}});
      if (ranks == 1) group.back().plan.rings = {{0}};
    }
    return group;
  }

  const Tuning tuning(profile, ranks);
  std::vector<Run> runs = sort_into_runs(calls, tuning);
  if (profile.order == Order::nccl) {
    const auto node_count = static_cast<int>(std::set(nodes.begin(), nodes.end()).size());
    for (Run& run : runs) {
      const Call& call = calls[run.calls.front()];
      run.method = {profile.algorithm_for(call, ranks, node_count), profile.protocol_for(call.op)};
    }
  }
  for (const Cut& cut : cut_into_channels(calls, runs, tuning)) {
    PlannedCall planned = plan_for_cut(calls[group.size()], cut, tuning);
    if (planned.algorithm == Algorithm::ring) {
      planned.plan.rings = make_rings(profile, ranks, sequence + group.size());
    } else if (planned.algorithm == Algorithm::tree) {
      planned.plan.trees = make_trees(nodes, profile.channels);
    }
    group.push_back(std::move(planned));
  }
  return group;
}

}  // namespace

int Plan::position_of(int rank, int channel) const {
  if (rings.empty()) return has_relative_trees ? rank : 0;
  const std::vector<int>& ring = rings[channel % rings.size()];
  return static_cast<int>(std::ranges::find(ring, rank) - ring.begin());
}

Plan make_plan(const Profile& profile, const Call& call, std::span<const int> nodes,
               uint64_t sequence) {
  std::vector<int> job_ranks(nodes.size());
  std::iota(job_ranks.begin(), job_ranks.end(), 0);
  return std::move(plan_group(profile, {&call, 1}, nodes, job_ranks, sequence).front().plan);
}

std::vector<PlannedCall> plan_group(const Profile& profile, std::span<const Call> calls,
                                    std::span<const int> nodes, std::span<const int> job_ranks,
                                    uint64_t sequence) {
  if (profile.like.empty() || nodes.size() == 1) {
    return plan_by_settings(profile, calls, nodes, sequence);
  }
  std::vector<PlannedCall> group = follow_log(profile, calls, job_ranks);
  const auto lacks_plan = [](const PlannedCall& call) { return call.plan.segments.empty(); };
  if (std::ranges::none_of(group, lacks_plan)) return group;
  const Profile usual{
      .order = profile.order, .seed = profile.seed, .architecture = profile.architecture};
  std::vector<PlannedCall> instead = plan_by_settings(usual, calls, nodes, sequence);
  for (std::size_t index = 0; index < group.size(); ++index) {
    if (!lacks_plan(group[index])) continue;
    instead[index].obstacle = std::move(group[index].obstacle);
    group[index] = std::move(instead[index]);
  }
  return group;
}

}  // namespace manyrank::fakecomm
