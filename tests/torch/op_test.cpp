// An op as a value: what planning it finds out, and that only running it has an effect.

#include "device/op.h"

#include "mlp.h"

namespace manyrank::test {
namespace {

MANYRANK_TORCH_TEST(PlannedOp, KnowsItsBytesAndChangesNothingUntilItRuns, 2) {
  const at::Tensor sum = at::randn({8}, rank.device());
  const at::Tensor term = at::randn({8}, rank.device());
  const at::Tensor before = sum.cpu();
  const pytorch::OpTraits traits;
  torch::jit::Stack stack{sum, term, 1};
  pytorch::TensorOp op = pytorch::plan_op(
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::add_", "Tensor"), stack, traits);

  EXPECT_TRUE(stack.empty());
  EXPECT_EQ(op.stream, (sim::Stream{rank.index(), 0}));
  EXPECT_NE(op.site, sim::SiteId{});
  ASSERT_EQ(op.accesses.size(), 2);
  EXPECT_EQ(op.accesses[0].begin, sim::address_of(sum.data_ptr()));
  EXPECT_EQ(op.accesses[0].size, 8 * sizeof(float));
  EXPECT_TRUE(op.accesses[0].writes);
  EXPECT_EQ(op.accesses[1].begin, sim::address_of(term.data_ptr()));
  EXPECT_FALSE(op.accesses[1].writes);
  EXPECT_TRUE(sum.cpu().equal(before));

  // It reads its inputs when it runs, and not as they were when it was planned.
  term.fill_(2);
  pytorch::run_op(std::move(op), stack);
  EXPECT_TRUE(stack.at(0).toTensor().is_same(sum));
  EXPECT_TRUE(sum.cpu().equal(before.add(2)));
}

}  // namespace
}  // namespace manyrank::test
