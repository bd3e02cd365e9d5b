#include "log/member_log.h"

namespace manyrank::fakecomm {
namespace {

constexpr std::array kLoggedProtocols{Protocol::ll, Protocol::ll128, Protocol::simple};

bool is_channel(int channel) { return channel >= 0 && channel < Profile::kMaxChannels; }

}  // namespace

bool MemberLog::read(Scanner text) {
  int channel = 0;
  int before = 0;
  int own = 0;
  if (text.read("Ring", channel, ":", before, "->", own, "->") && is_channel(channel)) {
    rank = own;
    ring_predecessors[channel] = before;
    return true;
  }
  if (int count = 0; text.read(count, "coll channels") && is_channel(count - 1)) {
    known.channels = count;
    return true;
  }
  return read_ring(text) || read_trees(text) || read_threads(text);
}

// "Channel 00/02 : 0 1 2". A connection's line begins alike, but has a device after its first rank.
bool MemberLog::read_ring(Scanner text) {
  int channel = 0;
  int count = 0;
  if (!text.read("Channel", channel) || !is_channel(channel)) return false;
  const bool has_count = text.read("/", count) && is_channel(count - 1);
  if (!text.read(":")) return false;
  std::vector<int> ring;
  for (int next = 0; text.read(next);) ring.push_back(next);
  if (ring.size() < 2 || ring.front() != 0) return false;
  rank = 0;
  rings[channel] = std::move(ring);
  if (has_count) known.channels = count;
  return true;
}

// "Trees [0] CHILD/CHILD/CHILD->RANK->PARENT [1] ...". NCCL 2.4 began with the parent.
bool MemberLog::read_trees(Scanner text) {
  if (!text.read("Trees")) return false;
  // NCCL ends a line at 1,023 bytes, of which its time and its sender take some.
  const bool may_be_cut = text.rest().size() > 850;
  while (text.find("[")) {
    int channel = 0;
    int own = 0;
    TreeNode node{.children = std::vector<int>(3)};
    std::vector<int>& down = node.children;
    if (!text.read(channel, "]") || !is_channel(channel)) break;
    if (text.read(down[0], "/", down[1], "/", down[2], "->", own, "->")) {
      text.read(node.parent);
    } else if (!text.read(node.parent, "->", own, "->", down[0], "/", down[1], "/", down[2])) {
      break;
    }
    std::erase(down, -1);
    rank = own;
    trees[channel] = std::move(node);
  }
  if (may_be_cut) known.first_cut_tree = static_cast<int>(trees.size());
  return !trees.empty();
}

bool MemberLog::read_threads(Scanner text) {
  std::array<std::uint32_t, 3> numbers{};
  const auto keep = [&](std::map<Method, std::uint64_t>& table, Algorithm algorithm) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      table[{algorithm, kLoggedProtocols.at(i)}] = numbers.at(i);
    }
  };
  if (text.read("threadThresholds")) {
    for (const Algorithm algorithm : {Algorithm::tree, Algorithm::ring}) {
      if (!text.read(numbers[0], "/", numbers[1], "/", numbers[2], "|")) break;
      keep(known.thread_thresholds, algorithm);
    }
    return true;
  }
  if (text.read("Algorithm", "|")) {
    columns_.clear();
    for (std::string_view name; text.read(name, "|");) {
      std::optional<Algorithm>& column = columns_.emplace_back();
      if (name == "Ring") column = Algorithm::ring;
      if (name == "Tree") column = Algorithm::tree;
      if (name == "PAT") column = Algorithm::pat;
    }
    return true;
  }
  if (!text.read("Max NThreads", "|")) return false;
  for (const std::optional<Algorithm> algorithm : std::exchange(columns_, {})) {
    if (!text.read(numbers[0], "|", numbers[1], "|", numbers[2], "|")) break;
    if (algorithm) keep(known.threads, *algorithm);
  }
  return true;
}

}  // namespace manyrank::fakecomm
