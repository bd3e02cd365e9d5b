// Correct programs, on each kind of rank.

#include "hosts.h"

namespace manyrank::test {
namespace {

MANYRANK_ON_EACH_BACK_END(Collectives);

float real(int number) { return static_cast<float>(number); }

TEST_P(Collectives, BroadcastGatherAndScatter) {
  run_clean(3, [](Rank& rank) {
    const auto one = rank.floats({real(rank.index)});
    const auto all = rank.floats({7, 8, 9});
    rank.run(rank.call(Op::gather, one, all, 1));
    EXPECT_EQ(rank.read(all), (rank.index == 1 ? Floats{0, 1, 2} : Floats{7, 8, 9}));
    rank.run(rank.call(Op::scatter, all, one, 2));
    EXPECT_EQ(rank.read(one), Floats{real(7 + rank.index)});
    rank.run(rank.call(Op::broadcast, all, all, 1));
    EXPECT_EQ(rank.read(all), (Floats{0, 1, 2}));
  });
}

TEST_P(Collectives, AllGatherInPlace) {
  run_clean(4, [](Rank& rank) {
    const auto all = rank.floats(Floats(4, real(rank.index)));
    rank.run(rank.call(Op::all_gather, all.subspan(rank.index, 1), all));
    EXPECT_EQ(rank.read(all), (Floats{0, 1, 2, 3}));
  });
}

TEST_P(Collectives, AllToAll) {
  run_clean(2, [](Rank& rank) {
    const float base = real(10 * rank.index);
    const auto out = rank.floats({0, 0});
    rank.run(rank.call(Op::all_to_all, rank.floats({base, base + 1}), out));
    EXPECT_EQ(rank.read(out), (Floats{real(rank.index), real(10 + rank.index)}));
  });
}

TEST_P(Collectives, GroupedSendsAndReceivesFormARingOfAnySize) {
  for (const int ranks : {1, 2, 5}) {
    run_clean(ranks, [&](Rank& rank) {
      const int previous = (rank.index + ranks - 1) % ranks;
      const auto out = rank.floats({-1});
      fakecomm::Group group;
      group.add(rank.world, rank.stream,
                rank.call(Op::send, rank.floats({real(rank.index)}), {}, (rank.index + 1) % ranks));
      group.add(rank.world, rank.stream, rank.call(Op::recv, {}, out, previous));
      group.launch();
      EXPECT_EQ(rank.read(out), Floats{real(previous)});
    });
  }
}

TEST_P(Collectives, SplitOrdersByKeyThenByRank) {
  run_clean(5, [](Rank& rank) {
    const std::vector<int> colors{7, 7, fakecomm::Communicator::kNoColor, 7, 0};
    const std::vector<int> keys{5, 5, 0, -1, 0};
    const auto child = rank.world.split(colors[rank.index], keys[rank.index]);
    ASSERT_EQ(child.has_value(), rank.index != 2);
    if (!child) return;
    const auto all = rank.floats(Floats(child->size()));
    child->run(rank.stream, rank.call(Op::all_gather, rank.floats({real(rank.index)}), all));
    EXPECT_EQ(rank.read(all), (rank.index == 4 ? Floats{4} : Floats{3, 0, 1}));
  });
}

TEST_P(Collectives, CommunicatorsOnTheirOwnStreamsNeedNoCommonOrder) {
  run_clean(2, [](Rank& rank) {
    const std::vector communicators = rank.two_connected();
    const std::vector data{rank.floats({1}), rank.floats({10})};
    for (const int which : {rank.index, 1 - rank.index}) {
      communicators[which].run({rank.index, 1 + which},
                               rank.call(Op::all_reduce, data[which], data[which]));
    }
    rank.context.synchronize_device(rank.index);
    EXPECT_EQ(data[0][0], 2);
    EXPECT_EQ(data[1][0], 20);
  });
}

TEST_P(Collectives, AnEventOrdersAnotherStreamAfterATransfer) {
  run_clean(2, [](Rank& rank) {
    const fakecomm::Communicator other = rank.world.split(0, 0).value();
    const auto data = rank.floats({real(rank.index + 1)});
    const sim::Event summed = other.run({rank.index, 1}, rank.call(Op::all_reduce, data, data));
    rank.context.wait(rank.stream, summed);
    Call product = rank.call(Op::all_reduce, data, data);
    product.reduce_op = fakecomm::ReduceOp::prod;
    rank.run(product);
    EXPECT_EQ(rank.read(data), Floats{9});
  });
}

TEST_P(Collectives, AnOpOnTheBytesOfATransferWaitsForIt) {
  run_clean(3, [](Rank& rank) {
    const auto data = rank.floats({1});
    rank.run(rank.call(Op::all_reduce, data, data));
    const sim::Access read{sim::address_of(data.data()), 4, false};
    rank.context.access(rank.stream, "read", {&read, 1});
    EXPECT_EQ(data[0], 3);
  });
}

TEST_P(Collectives, TheFirstQueryAnswersNotYet) {
  run_clean(1, [](Rank& rank) {
    const auto data = rank.floats({1});
    const sim::Event end = rank.world.run(rank.stream, rank.call(Op::all_reduce, data, data));
    EXPECT_FALSE(rank.context.query(end));
    EXPECT_TRUE(rank.context.query(end));
  });
}

TEST_P(Collectives, FreedMemoryOutlivesItsTransfer) {
  run_clean(2, [](Rank& rank) {
    const fakecomm::Communicator gate = rank.world.split(0, 0).value();
    const auto data = rank.floats({real(5 * (1 - rank.index))});
    rank.run(rank.call(Op::gather, rank.floats({0}), rank.floats({0, 0}), 1));  // connects
    rank.context.synchronize(rank.stream);
    const auto blocks = [&] {
      return rank.context.with_memory([](auto& memory) { return memory.stats(0).blocks.current; });
    };
    if (rank.index == 0) {
      const auto before = blocks();
      rank.world.run({0, 1}, rank.call(Op::send, data, {}, 1));
      rank.context.free(reinterpret_cast<std::byte*>(data.data()));
      EXPECT_NE(rank.floats({-1}).data(), data.data());
      EXPECT_EQ(blocks(), before);
    }
    gate.run(rank.stream, {.op = Op::barrier});
    if (rank.index == 1) {
      rank.run(rank.call(Op::recv, {}, data, 0));
      EXPECT_EQ(rank.read(data), Floats{5});
    }
  });
}

TEST_P(Collectives, ManyMoreCallsThanTheQueueHolds) {
  constexpr int kCalls = 3 * sim::Context::kQueueDepth;
  const sim::Report report = run(2, [](Rank& rank) {
    const auto data = rank.floats({real(rank.index)});
    Call call = rank.call(Op::all_reduce, data, data);
    call.reduce_op = fakecomm::ReduceOp::max;
    for (int i = 0; i < kCalls; ++i) rank.run(call);
    EXPECT_EQ(rank.read(data), Floats{1});
  });
  EXPECT_EQ(report.exit_status(), 0);
  EXPECT_EQ(report.checked_calls, 2 * kCalls);
}

TEST_P(Collectives, AbortEndsUnmatchedCalls) {
  run_clean(2, [](Rank& rank) {
    if (rank.index != 0) return;
    const auto data = rank.floats({1});
    const fakecomm::Communicator alone(rank.context, {"alone"});
    alone.run(rank.stream, rank.call(Op::recv, {}, data, 0));
    alone.run(rank.stream, rank.call(Op::all_reduce, data, data));
    alone.abort();
    EXPECT_EQ(rank.read(data), Floats{1});
  });
}

TEST_P(Collectives, MisuseThrows) {
  run_clean(2, [](Rank& rank) {
    const auto data = rank.floats({1, 2, 3});
    EXPECT_THROW(rank.run(rank.call(Op::broadcast, data, data, 2)), std::invalid_argument);
    EXPECT_THROW(rank.run(rank.call(Op::all_gather, data.first(1), data)), std::invalid_argument);
    EXPECT_THROW(rank.world.run({1 - rank.index, 0}, {.op = Op::barrier}), std::invalid_argument);
  });
}

}  // namespace
}  // namespace manyrank::test
