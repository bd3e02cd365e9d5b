#include <algorithm>
#include <numeric>

#include "log/member_log.h"

namespace manyrank::fakecomm {
namespace {

using MemberLogs = std::vector<const MemberLog*>;
using Gpu = std::pair<std::size_t, int>;  // a process and one of its devices
// By their size, their id and their place in the order of creation.
using ByIdentity = std::map<std::tuple<int, std::string, int>, MemberLogs>;
using BySize = std::multimap<int, MemberLogs, std::greater<>>;

Gpu gpu_of(const MemberLog& member) { return {member.process, member.device}; }

bool names_each_rank_once(std::vector<int> named, int ranks) {
  std::ranges::sort(named);
  return std::ssize(named) == ranks && named.front() == 0 && named.back() == ranks - 1 &&
         std::ranges::adjacent_find(named) == named.end();
}

// Rank 0's line if that is whole, or else from each rank's neighbour.
std::vector<int> join_ring(const MemberLogs& members, int ranks, int channel) {
  std::map<int, int> next;
  for (const MemberLog* member : members) {
    const auto line = member->rings.find(channel);
    if (line != member->rings.end() && names_each_rank_once(line->second, ranks))
      return line->second;
    if (member->ring_predecessors.contains(channel)) {
      next[member->ring_predecessors.at(channel)] = member->rank;
    }
  }
  std::vector<int> ring{0};
  while (std::ssize(ring) < ranks && next.contains(ring.back())) ring.push_back(next[ring.back()]);
  return names_each_rank_once(ring, ranks) ? ring : std::vector<int>();
}

// A rank whose line is lost is known from its child's, unless it has several: their order matters.
Tree join_tree(const MemberLogs& members, int ranks, int channel) {
  std::map<int, const MemberLog::TreeNode*> lines;
  for (const MemberLog* member : members) {
    if (member->trees.contains(channel)) lines[member->rank] = &member->trees.at(channel);
  }
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < ranks; };
  Tree tree{.children = std::vector<std::vector<int>>(ranks)};
  for (const auto& [rank, line] : lines) {
    if (!std::ranges::all_of(line->children, is_rank)) return {};
    tree.children[rank] = line->children;
    if (!is_rank(line->parent) || lines.contains(line->parent)) continue;
    if (!tree.children[line->parent].empty()) return {};
    tree.children[line->parent] = {rank};
  }

  std::vector<int> parents(ranks);
  for (const std::vector<int>& children : tree.children) {
    for (const int child : children) ++parents[child];
  }
  if (std::ranges::count(parents, 0) != 1 || std::ranges::max(parents) > 1) return {};
  tree.root = static_cast<int>(std::ranges::find(parents, 0) - parents.begin());
  std::vector<int> reached{tree.root};
  for (std::size_t i = 0; i < reached.size(); ++i) {
    std::ranges::copy(tree.children[reached[i]], std::back_inserter(reached));
  }
  return std::ssize(reached) == ranks ? tree : Tree{};
}

LoggedCommunicator join(const MemberLogs& members, int ranks, const std::map<Gpu, int>& job_ranks) {
  LoggedCommunicator whole{.ranks = ranks, .job_ranks = std::vector<int>(ranks, -1)};
  int named_channels = 0;
  for (const MemberLog* member : members) {
    const LoggedCommunicator& known = member->known;
    whole.nodes = std::max(whole.nodes, known.nodes);
    whole.channels = std::max(whole.channels, known.channels);
    whole.first_cut_tree = std::min(whole.first_cut_tree, known.first_cut_tree);
    whole.variables.are_shown |= member->variables->are_shown;
    std::ranges::transform(whole.variables.buffer_bytes, member->variables->buffer_bytes,
                           whole.variables.buffer_bytes.begin(), std::ranges::max);
    whole.has_first_rank |= member->rank == 0;
    whole.threads.insert(known.threads.begin(), known.threads.end());
    whole.thread_thresholds.insert(known.thread_thresholds.begin(), known.thread_thresholds.end());
    for (const auto& [size, choices] : known.choices) {
      whole.choices[size].insert(choices.begin(), choices.end());
    }
    if (const auto found = job_ranks.find(gpu_of(*member)); found != job_ranks.end()) {
      whole.job_ranks[member->rank] = found->second;
    }
    named_channels = std::max<int>({named_channels, static_cast<int>(member->rings.size()),
                                    static_cast<int>(member->trees.size())});
  }
  for (int channel = 0; channel < std::max(whole.channels, named_channels); ++channel) {
    whole.rings.push_back(join_ring(members, ranks, channel));
    whole.trees.push_back(join_tree(members, ranks, channel));
  }
  return whole;
}

// An excerpt may lack the lines with the size. The rings and trees then name the highest rank.
int highest_rank_in(const MemberLogs& members) {
  int highest = 0;
  for (const MemberLog* member : members) {
    highest = std::max(highest, member->rank);
    for (const auto& [channel, ring] : member->rings) {
      highest = std::max(highest, std::ranges::max(ring));
    }
    for (const auto& [channel, node] : member->trees) {
      for (const int child : node.children) highest = std::max(highest, child);
    }
  }
  return highest;
}

// An excerpt may also begin after some members have logged the size. If it has one communicator
// besides, and that lacks just such ranks, they are its.
void adopt_unsized(ByIdentity& groups) {
  if (groups.size() != 2 || std::get<0>(groups.begin()->first) != 0) return;
  const MemberLogs& unsized = groups.begin()->second;
  const int ranks = std::get<0>(groups.rbegin()->first);
  MemberLogs& sized = groups.rbegin()->second;
  const auto is_lacking = [&](const MemberLog* member) {
    return member->rank < ranks && std::ranges::count(sized, member->rank, &MemberLog::rank) == 0;
  };
  if (!std::ranges::all_of(unsized, is_lacking)) return;
  sized.insert(sized.end(), unsized.begin(), unsized.end());
  groups.erase(groups.begin());
}

bool is_child(const MemberLog* member) { return member->id.find('/') != std::string::npos; }

// One torn line can make up a member, but not one with a size and channels too.
bool is_certain(const MemberLog& member) {
  return member.known.ranks != 0 && (member.known.channels != 0 || !member.trees.empty());
}

// A torn id splits a communicator, so the parts of one size may make up for each other.
bool lacks_members(const BySize& by_size) {
  std::map<int, std::set<int>> in_parts;  // by size
  std::set<int> sizes;
  for (const auto& [ranks, members] : by_size) {
    std::set<int> found;
    for (const MemberLog* member : members) found.insert(member->rank);
    if (std::ssize(found) == ranks) continue;
    in_parts[ranks].merge(found);
    if (!members.front()->id.empty() && is_certain(*members.front())) sizes.insert(ranks);
  }
  return std::ranges::any_of(sizes, [&](int ranks) { return std::ssize(in_parts[ranks]) < ranks; });
}

// Whether the log shows that its largest communicators are not of all ranks of one job. A device
// mesh may never make such a communicator.
bool lacks_world(const BySize& by_size) {
  const int most = by_size.begin()->first;
  std::set<Gpu> gpus;
  std::set<Gpu> in_largest;
  std::set<std::pair<Gpu, int>> places;  // in the largest that have no parent
  for (const auto& [ranks, members] : by_size) {
    for (const MemberLog* member : members) {
      if (!is_certain(*member)) continue;
      gpus.insert(gpu_of(*member));
      if (ranks != most || is_child(member)) continue;
      in_largest.insert(gpu_of(*member));
      places.emplace(gpu_of(*member), member->rank);
    }
  }
  std::set<int> taken;
  for (const auto& [gpu, rank] : places) taken.insert(rank);
  if (std::ssize(gpus) > most || places.size() > std::min(in_largest.size(), taken.size())) {
    return true;
  }
  // If the log has all of the largest, a member that it lacks is outside of that.
  return std::ssize(gpus) == most && lacks_members(by_size);
}

}  // namespace

std::vector<LoggedCommunicator> join_members(const MemberLogs& members) {
  constexpr int kMostRanks = 1 << 20;
  // Without an id, the n-th communicators of one size on all GPUs are taken for one.
  ByIdentity by_identity;
  std::map<std::pair<Gpu, int>, int> made;
  for (const MemberLog* member : members) {
    const int ranks = member->known.ranks;
    if (member->rank < 0 || (ranks != 0 && member->rank >= ranks)) continue;
    const int nth = member->id.empty() ? made[{gpu_of(*member), ranks}]++ : 0;
    by_identity[{ranks, member->id, nth}].push_back(member);
  }

  adopt_unsized(by_identity);

  BySize by_size;
  for (auto& [identity, found] : by_identity) {
    const int size = std::get<0>(identity);
    const int last = size != 0 ? size - 1 : highest_rank_in(found);
    if (last > 0 && last < kMostRanks) by_size.emplace(last + 1, std::move(found));
  }
  const int world = by_size.empty() || lacks_world(by_size) ? 0 : by_size.begin()->first;
  std::map<Gpu, int> job_ranks;
  std::vector<LoggedCommunicator> communicators;
  for (const auto& [ranks, found] : by_size) {
    if (ranks == world) {
      for (const MemberLog* member : found) job_ranks.emplace(gpu_of(*member), member->rank);
    }
    LoggedCommunicator& whole = communicators.emplace_back(join(found, ranks, job_ranks));
    if (ranks == world && std::ranges::none_of(found, is_child)) {
      std::iota(whole.job_ranks.begin(), whole.job_ranks.end(), 0);
    }
  }
  return communicators;
}

}  // namespace manyrank::fakecomm
