// Random valid programs, through the C interfaces, against a model that takes one step at a time.

#include <algorithm>
#include <numeric>
#include <random>

#include "hosts.h"

namespace manyrank::test {
namespace {

MANYRANK_ON_EACH_BACK_END(RandomPrograms);

constexpr int kSlots = 6;
constexpr int kSlotSize = 24;
constexpr int kStreams = 3;
using Members = std::vector<int>;
using Memory = std::vector<unsigned>;

// One call, made by all members of one communicator. A send is a shift round that communicator.
struct Action {
  Op op;
  int count, root, from, to;  // the last two are slots
};

// Either a split of a communicator, or a group of actions on it that use different slots.
struct Step {
  int comm = 0;
  std::vector<int> colors, keys;  // by world rank
  std::vector<Action> actions;
  std::vector<int> streams;  // by world rank
};

class Program {
 public:
  explicit Program(unsigned seed) : random_(seed), ranks(1 + pick(6)) {
    Members world(ranks);
    std::iota(world.begin(), world.end(), 0);
    comms_.push_back(world);
    for (int rank = 0; rank < ranks; ++rank) {
      initial.emplace_back(kSlots * kSlotSize);
      std::ranges::generate(initial.back(), std::ref(random_));
    }
    expected = initial;
    for (int i = 0; i < 25; ++i) pick(6) == 0 ? add_split() : add_group();
  }

  [[nodiscard]] int position(int comm, int rank) const {
    const auto found = std::ranges::find(comms_[comm], rank);
    return found == comms_[comm].end() ? -1 : static_cast<int>(found - comms_[comm].begin());
  }
  [[nodiscard]] int size_of(int comm) const { return static_cast<int>(comms_[comm].size()); }

 private:
  std::mt19937 random_;
  std::vector<Members> comms_;

  int pick(std::size_t bound) { return static_cast<int>(random_() % bound); }

  // Each split adds two communicators, one for each color. They may be empty.
  void add_split() {
    Step step{.comm = pick(comms_.size())};
    for (int rank = 0; rank < ranks; ++rank) {
      step.colors.push_back(pick(8) == 0 ? NCCL_SPLIT_NOCOLOR : pick(2));
      step.keys.push_back(pick(3));
    }
    for (const int color : {0, 1}) {
      Members child = comms_[step.comm];
      std::erase_if(child, [&](int rank) { return step.colors[rank] != color; });
      std::ranges::stable_sort(child, {}, [&](int rank) { return step.keys[rank]; });
      comms_.push_back(child);
    }
    steps.push_back(step);
  }

  void add_group() {
    Step step{.comm = pick(comms_.size())};
    if (size_of(step.comm) == 0) return;
    for (int rank = 0; rank < ranks; ++rank) step.streams.push_back(pick(kStreams));
    std::array<int, kSlots> slots{0, 1, 2, 3, 4, 5};
    std::ranges::shuffle(slots, random_);
    for (int i = pick(3); i >= 0; --i) {
      const int op = pick(9);
      step.actions.push_back({op == 8 ? Op::send : static_cast<Op>(op), pick(5),
                              pick(size_of(step.comm)), slots.at(2 * i), slots.at(2 * i + 1)});
      model(step.actions.back(), comms_[step.comm]);
    }
    steps.push_back(step);
  }

  void model(const Action& action, const Members& members) {
    const auto size = static_cast<int>(members.size());
    for (int me = 0; me < size; ++me) {
      for (int i = 0; i < action.count; ++i) {
        const auto in = [&](int who, int block) {
          return expected[members[who]][action.from * kSlotSize + block * action.count + i];
        };
        const auto out = [&](int block) -> unsigned& {
          return expected[members[me]][action.to * kSlotSize + block * action.count + i];
        };
        const auto sum = [&](int block) {
          unsigned total = 0;
          for (int who = 0; who < size; ++who) total += in(who, block);
          return total;
        };
        const Op op = action.op;
        const bool is_root = me == action.root;
        if (op == Op::all_reduce || (op == Op::reduce && is_root)) out(0) = sum(0);
        if (op == Op::reduce_scatter) out(0) = sum(me);
        if (op == Op::broadcast) out(0) = in(action.root, 0);
        if (op == Op::scatter) out(0) = in(action.root, me);
        if (op == Op::send) out(0) = in((me + size - action.root) % size, 0);
        for (int who = 0; who < size; ++who) {
          if (op == Op::all_gather || (op == Op::gather && is_root)) out(who) = in(who, 0);
          if (op == Op::all_to_all) out(who) = in(who, me);
        }
      }
    }
  }

 public:
  int ranks;
  std::vector<Step> steps;
  std::vector<Memory> initial, expected;
};

ncclResult_t perform(const Action& a, unsigned* memory, int me, int size, ncclComm_t comm,
                     cudaStream_t stream) {
  const unsigned* const in = memory + a.from * kSlotSize;
  unsigned* const out = memory + a.to * kSlotSize;
  switch (a.op) {
    case Op::all_reduce:
      return ncclAllReduce(in, out, a.count, ncclUint32, ncclSum, comm, stream);
    case Op::reduce:
      return ncclReduce(in, out, a.count, ncclUint32, ncclSum, a.root, comm, stream);
    case Op::reduce_scatter:
      return ncclReduceScatter(in, out, a.count, ncclUint32, ncclSum, comm, stream);
    case Op::broadcast:
      return ncclBroadcast(in, out, a.count, ncclUint32, a.root, comm, stream);
    case Op::all_gather:
      return ncclAllGather(in, out, a.count, ncclUint32, comm, stream);
    case Op::gather:
      return ncclGather(in, out, a.count, ncclUint32, a.root, comm, stream);
    case Op::scatter:
      return ncclScatter(in, out, a.count, ncclUint32, a.root, comm, stream);
    case Op::all_to_all:
      return ncclAlltoAll(in, out, a.count, ncclUint32, comm, stream);
    default:
      ncclSend(in, a.count, ncclUint32, (me + a.root) % size, comm, stream);
      return ncclRecv(out, a.count, ncclUint32, (me + size - a.root) % size, comm, stream);
  }
}

// Each step goes on any stream, after an event from the one before; the host waits only at the end.
void execute(const Program& program, manyrank::Rank& rank) {
  const int me = rank.index();
  unsigned* const memory = rank.upload(program.initial[me]);
  std::array<cudaStream_t, kStreams> streams{rank.stream(), nullptr};
  cudaEvent_t last = nullptr;
  cudaStreamCreateWithFlags(&streams[2], cudaStreamNonBlocking);
  cudaEventCreate(&last);
  std::vector<ncclComm_t> comms{rank.comm()};
  for (const Step& step : program.steps) {
    const int position = program.position(step.comm, me);
    if (!step.colors.empty()) {
      comms.resize(comms.size() + 2);
      if (position < 0) continue;
      ncclComm_t* const child = &comms[comms.size() - (step.colors[me] == 1 ? 1 : 2)];
      ASSERT_EQ(ncclCommSplit(comms[step.comm], step.colors[me], step.keys[me], child, nullptr),
                ncclSuccess);
    } else if (position >= 0) {
      cudaStream_t stream = streams.at(step.streams[me]);
      cudaStreamWaitEvent(stream, last);
      ncclGroupStart();
      for (const Action& action : step.actions)
        perform(action, memory, position, program.size_of(step.comm), comms[step.comm], stream);
      ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
      cudaEventRecord(last, stream);
    }
  }
  cudaStreamWaitEvent(rank.stream(), last);
  EXPECT_EQ(rank.download(memory, program.expected[me].size()), program.expected[me]);
}

TEST_P(RandomPrograms, AgreeWithASequentialModel) {
  for (unsigned seed = 0; seed < (GetParam() == Host::processes ? 40 : 200); ++seed) {
    const Program program(seed);
    const Report report =
        run_in_test({.ranks = program.ranks, .host = GetParam(), .on = GetParam().on},
                    [&](manyrank::Rank& rank) { execute(program, rank); });
    ASSERT_TRUE(report.findings.empty() && !HasFailure()) << "seed " << seed << "\n"
                                                          << report.to_text();
  }
}

}  // namespace
}  // namespace manyrank::test
