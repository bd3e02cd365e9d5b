#include "orders/schedule.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "manyrank/kernels/ring.h"
#include "orders/algorithms.h"

namespace manyrank::fakecomm {
namespace {

using std::uint64_t;

uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
uint64_t round_up(uint64_t a, uint64_t multiple) { return divide_up(a, multiple) * multiple; }

bool has_block_for_each_rank(Op op) { return op == Op::reduce_scatter || op == Op::all_gather; }

// NCCL's measure of a call's load is its traffic: its bytes times this.
uint64_t weight_of(Op op, int ranks) {
  if (has_block_for_each_rank(op)) return ranks;
  return op == Op::all_reduce ? 2 : 1;
}

// NCCL sorts by traffic only roughly: in KiB up to 1 GiB, by the three leading bits.
uint64_t size_class_of(uint64_t traffic) {
  const uint64_t kibibytes = std::min<uint64_t>(traffic, 1U << 30U) >> 10U;
  const int dropped = std::max<int>(std::bit_width(kibibytes), 3) - 3;
  return kibibytes >> dropped << dropped;
}

// Calls of one kind share a kernel function, given one method.
using CallKind = std::tuple<Op, ReduceOp, DataType>;

CallKind kind_of(const Call& call) {
  if (!reduces(call.op)) return {call.op, ReduceOp::sum, DataType::int8};
  ReduceOp op = call.reduce_op;
  if (op == ReduceOp::min) op = ReduceOp::max;
  if (op == ReduceOp::avg && is_floating(call.type)) op = ReduceOp::premul_sum;
  return {call.op, op, call.type};
}

// From 2.29 on, broadcasts come last, and have a schedule of their own if their roots differ.
std::vector<std::size_t> in_order_of_entry(std::span<const Call> group, int version) {
  std::vector<std::size_t> entered;
  std::vector<std::size_t> broadcasts;
  std::set<int> roots;
  for (std::size_t index = 0; index < group.size(); ++index) {
    const Call& call = group[index];
    if (call.op > Op::all_gather || call.count == 0) continue;
    const bool comes_last = call.op == Op::broadcast && version >= 22900;
    (comes_last ? broadcasts : entered).push_back(index);
    if (comes_last) roots.insert(call.peer);
  }
  if (roots.size() == 1) entered.insert(entered.end(), broadcasts.begin(), broadcasts.end());
  return entered;
}

// A call as it waits for its channels.
struct Task {
  std::size_t index = 0;
  const Call* call = nullptr;
  Method method;
  uint64_t weight = 0;
  uint64_t channels = 0;  // that its run is worth

  // Signed integers run the kernels of the unsigned ones.
  [[nodiscard]] auto function() const {
    auto [op, reduce_op, type] = kind_of(*call);
    const bool is_signed =
        type == DataType::int8 || type == DataType::int32 || type == DataType::int64;
    return std::tuple(op, reduce_op, static_cast<int>(type) + (is_signed ? 1 : 0), method);
  }
};

uint64_t channels_for(std::span<const Call> group, const Run& run, const Tuning& tuning) {
  if (run.channels != 0) return run.channels;
  const auto threads = tuning.threads.find(run.method);
  const auto threshold = tuning.thread_thresholds.find(run.method);
  if (threads == tuning.threads.end() || threshold == tuning.thread_thresholds.end() ||
      threads->second * threshold->second == 0) {
    return tuning.channels;
  }
  uint64_t bytes = 0;
  for (const std::size_t index : run.calls) {
    bytes += bytes_of(group[index]) * (has_block_for_each_rank(group[index].op) ? tuning.ranks : 1);
  }
  return std::clamp<uint64_t>(bytes / (threads->second * threshold->second), 1, tuning.channels);
}

// A kernel's arguments hold a limited number of batches. A batch is up to ten tasks of one channel
// that run one function, and lie close together in the launch.
class Batches {
 public:
  static constexpr std::size_t kMost = 254;
  static constexpr std::size_t kMostTasks = 4 * kMost + 1;  // as NCCL guesses beforehand

  [[nodiscard]] bool have_room_for(const Cut& cut) const {
    return count_ + cut.counts.size() <= kMost;
  }

  void add(const Task& task, std::size_t position, const Cut& cut) {
    for (int channel = cut.first_channel; channel <= cut.last_channel(); ++channel) {
      Open& open = open_.at(channel);
      const bool is_new =
          open.task == nullptr || open.task->function() != task.function() || open.tasks == 10;
      if (is_new) open = {&task};
      if (is_new || position > open.position + 63) {
        open.position = position;
        ++count_;
      }
      ++open.tasks;
    }
  }

 private:
  struct Open {
    const Task* task = nullptr;
    std::size_t position = 0;
    int tasks = 0;
  };

  std::array<Open, Profile::kMaxChannels> open_{};
  std::size_t count_ = 0;
};

// One kernel launch. It fills one channel after another, each with an equal share of the traffic.
class ChannelFiller {
 public:
  ChannelFiller(std::span<const Task> tasks, const Tuning& tuning)
      : channels_(tuning.channels), least_(tuning.version >= 22900 ? 32768 : 16384) {
    uint64_t traffic = 0;
    uint64_t wanted = 0;
    for (const Task& task : tasks) {
      traffic += std::max(least_, bytes_of(*task.call) * task.weight);
      wanted += task.channels;
    }
    share_ = traffic / std::min(wanted, channels_);
    share_ = tuning.version >= 22900 ? round_up(share_, 16) : std::max(least_, share_);
  }

  // The cut falls on whole cells, each of which is the least traffic that is worth a channel.
  Cut take(const Task& task) {
    const uint64_t cell = round_up(divide_up(least_, task.weight), kernels::kPackBytes);
    const uint64_t cell_traffic = cell * task.weight;
    const std::vector<uint64_t> parts =
        parts_of(divide_up(bytes_of(*task.call), cell), cell_traffic);

    Cut cut{task.method, static_cast<int>(channel_)};
    uint64_t left = task.call->count;
    for (const uint64_t cells : parts) {
      cut.counts.push_back(std::min(left, cells * cell / size_of(task.call->type)));
      left -= cut.counts.back();
    }
    channel_ += parts.size() - 1;
    filled_ = (parts.size() == 1 ? filled_ : 0) + parts.back() * cell_traffic;
    if (filled_ >= share_ && channel_ + 1 < channels_) {
      ++channel_;
      filled_ = 0;
    }
    return cut;
  }

 private:
  // In cells. The first part fills up the current channel. If full shares of the rest would need
  // more channels than are left, it is divided evenly among those.
  [[nodiscard]] std::vector<uint64_t> parts_of(uint64_t cells, uint64_t cell_traffic) const {
    const uint64_t later = channels_ - channel_ - 1;
    if (later == 0) return {cells};
    std::vector<uint64_t> parts{std::min(cells, divide_up(share_ - filled_, cell_traffic))};
    uint64_t left = cells - parts.front();
    uint64_t each = divide_up(share_, cell_traffic);
    if (divide_up(left, each) > later) each = left / later;
    for (; left > 0; left -= parts.back()) {
      parts.push_back(parts.size() == later ? left : std::min(left, each));
    }
    return parts;
  }

  uint64_t channels_;
  uint64_t least_;
  uint64_t share_ = 0;
  uint64_t channel_ = 0;
  uint64_t filled_ = 0;  // of that channel's share
};

}  // namespace

Tuning::Tuning(const Profile& profile, int ranks)
    : ranks(ranks),
      version(profile.version),
      architecture(profile.architecture),
      channels(profile.channels),
      buffer_bytes(profile.buffer_bytes) {
  for (const Algorithm algorithm : {Algorithm::ring, Algorithm::tree, Algorithm::pat}) {
    for (const Protocol protocol : {Protocol::simple, Protocol::ll, Protocol::ll128}) {
      const Method method{algorithm, protocol};
      thread_thresholds[method] = protocol == Protocol::simple ? 64 : 8;
      if (algorithm == Algorithm::pat) continue;
      threads[method] = profile.threads.at(static_cast<std::size_t>(protocol));
    }
  }
  thread_thresholds[{Algorithm::ring, Protocol::ll}] *= ranks;
}

// The kind with the largest call comes first. Within a kind the sizes ascend, and a run goes on
// while they stay below four times its first.
std::vector<Run> sort_into_runs(std::span<const Call> group, const Tuning& tuning) {
  const auto traffic = [&](std::size_t index) {
    return bytes_of(group[index]) * weight_of(group[index].op, tuning.ranks);
  };
  std::vector<std::size_t> ascending = in_order_of_entry(group, tuning.version);
  std::ranges::stable_sort(ascending, {},
                           [&](std::size_t index) { return size_class_of(traffic(index)); });
  std::set<CallKind> done;
  std::vector<Run> runs;
  for (const std::size_t largest : std::views::reverse(ascending)) {
    const CallKind kind = kind_of(group[largest]);
    if (!done.insert(kind).second) continue;
    uint64_t limit = 0;
    for (const std::size_t index : ascending) {
      if (kind_of(group[index]) != kind) continue;
      if (traffic(index) >= limit) {
        limit = 4 * traffic(index);
        runs.emplace_back();
      }
      runs.back().calls.push_back(index);
    }
  }
  return runs;
}

std::vector<Cut> cut_into_channels(std::span<const Call> group, std::span<const Run> runs,
                                   const Tuning& tuning) {
  std::vector<Cut> cuts(group.size());
  std::vector<Task> tasks;
  for (const Run& run : runs) {
    const uint64_t channels = channels_for(group, run, tuning);
    const uint64_t factor = run.method.second == Protocol::ll && tuning.version >= 22600 ? 4 : 1;
    for (const std::size_t index : run.calls) {
      cuts[index].method = run.method;
      // The others come after all of these, and start again from the first channel.
      if (!has_known_order(run.method.first)) continue;
      const Call& call = group[index];
      tasks.push_back(
          {index, &call, run.method, weight_of(call.op, tuning.ranks) * factor, channels});
    }
  }
  for (std::span<const Task> left = tasks; !left.empty();) {
    const auto offered = left.first(std::min(left.size(), Batches::kMostTasks));
    ChannelFiller filler(offered, tuning);
    Batches batches;
    std::size_t taken = 0;
    for (const Task& task : offered) {
      Cut cut = filler.take(task);
      if (!batches.have_room_for(cut)) break;
      batches.add(task, taken++, cut);
      cuts[task.index] = std::move(cut);
    }
    left = left.subspan(taken);
  }
  return cuts;
}

}  // namespace manyrank::fakecomm
