#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "manyrank/kernels/reduce.h"
#include "reference.h"

namespace manyrank::kernels {
namespace {

using reference::Bits;
using Columns = std::vector<std::vector<Bits>>;

template <typename Kernel>
std::vector<Bits> run(Kernel kernel, DataType type, ReduceOp op, const Columns& inputs,
                      const std::vector<Bits>& scales = std::vector<Bits>(8),
                      Variant variant = {}) {
  const std::size_t count = inputs[0].size();
  // Off by one element, so that nothing is aligned for a vector.
  const std::size_t skew = size_of(type);
  std::vector<std::vector<std::byte>> memory(inputs.size(),
                                             std::vector<std::byte>((count + 1) * skew));
  std::vector<Operand> operands;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    reference::pack(type, inputs[i], &memory[i][skew]);
    operands.push_back({&memory[i][skew], scales[i]});
  }
  kernel(type, op, operands, &memory.back()[skew], count, variant);
  return reference::unpack(type, &memory.back()[skew], count);
}

Bits one(DataType type, ReduceOp op, const std::vector<Bits>& elements) {
  Columns inputs;
  for (const Bits element : elements) inputs.push_back({element});
  return run(reduce_scalar, type, op, inputs)[0];
}

TEST(Kernels, IntegerAverageWrapsThenTruncates) {
  EXPECT_EQ(one(DataType::int8, ReduceOp::avg, {100, 100}), 256 - 28);
  EXPECT_EQ(one(DataType::int8, ReduceOp::avg, {256 - 7, 0}), 256 - 3);
  EXPECT_EQ(one(DataType::uint8, ReduceOp::avg, {100, 100}), 100);
}

TEST(Kernels, AverageFusesItsMultiplyAndAdd) {
  // 1, 1 and 7. With separate roundings the result would be 0x40400001.
  EXPECT_EQ(one(DataType::float32, ReduceOp::avg, {0x3F800000, 0x3F800000, 0x40E00000}),
            0x40400000);
}

TEST(Kernels, ReciprocalOfTheRankCountGoesThroughFloat) {
  EXPECT_EQ(to_element(DataType::float32, 1.0 / 7), 0x3E124925);
  EXPECT_EQ(to_element(DataType::float16, 1.0 / 3), 0x3555);
  EXPECT_EQ(to_element(DataType::bfloat16, 1.0 / 5), 0x3E4D);
  EXPECT_EQ(to_element(DataType::float8_e4m3, 1.0 / 3), 0x2B);
  EXPECT_EQ(to_element(DataType::float8_e5m2, 1.0 / 7), 0x31);
}

TEST(Kernels, EveryHopRounds) {
  // In bfloat16, 256 + 1 is 256 again, but 1 + 1 + 256 is 258.
  EXPECT_EQ(one(DataType::bfloat16, ReduceOp::sum, {0x4380, 0x3F80, 0x3F80}), 0x4380);
  EXPECT_EQ(one(DataType::bfloat16, ReduceOp::sum, {0x3F80, 0x3F80, 0x4380}), 0x4381);
}

TEST(Kernels, Float8SaturatesAndHalfOverflows) {
  EXPECT_EQ(one(DataType::float8_e4m3, ReduceOp::sum, {0x7E, 0x7E}), 0x7E);
  EXPECT_EQ(one(DataType::float8_e5m2, ReduceOp::max, {0x7C, 0x00}), 0x7B);
  EXPECT_EQ(one(DataType::float16, ReduceOp::sum, {0x7BFF, 0x7BFF}), 0x7C00);
}

TEST(Kernels, MinAndMaxIgnoreNanAndOrderZeros) {
  EXPECT_EQ(one(DataType::float32, ReduceOp::max, {0x7FC00000, 0x3F800000}), 0x3F800000);
  EXPECT_EQ(one(DataType::float32, ReduceOp::min, {0x00000000, 0x80000000}), 0x80000000);
  EXPECT_EQ(one(DataType::float32, ReduceOp::max, {0x80000000, 0x00000000}), 0x00000000);
  EXPECT_EQ(one(DataType::float32, ReduceOp::min, {0x7FC00000, 0xFFC00001}), 0x7FFFFFFF);
}

template <typename Check>
void for_random_cases(DataType type, std::size_t count, const Check& check) {
  std::mt19937_64 random(static_cast<int>(type));
  for (const ReduceOp op : reference::kAllOps) {
    for (const int ranks : {1, 2, 3, 8}) {
      for (const bool wild : {false, true}) {
        SCOPED_TRACE(testing::Message() << name_of(op) << " of " << ranks << ", wild " << wild);
        Columns inputs(ranks);
        for (auto& input : inputs) input = reference::random_elements(type, count, random, wild);
        check(op, inputs, reference::random_elements(type, ranks, random, wild));
      }
    }
  }
}

class EveryType : public testing::TestWithParam<DataType> {};

TEST_P(EveryType, ScalarKernelMatchesTheReference) {
  const DataType type = GetParam();
  for_random_cases(type, 4001, [&](ReduceOp op, const Columns& inputs, const auto& scales) {
    const reference::Traveller traveller(type, op, static_cast<int>(inputs.size()));
    const std::vector<Bits> got = run(reduce_scalar, type, op, inputs, scales);
    for (std::size_t i = 0; i < got.size(); ++i) {
      Bits value = traveller.depart(inputs[0][i], scales[0]);
      for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
        value = traveller.visit(inputs[rank][i], scales[rank], value);
      }
      ASSERT_EQ(got[i], traveller.land(value)) << "element " << i;
    }
  });
}

// Checks each instruction set that this CPU has.
void expect_vectors_match(DataType type, ReduceOp op, const Columns& inputs,
                          const std::vector<Bits>& scales, Variant variant = {}) {
  const std::vector<Bits> expected = run(reduce_scalar, type, op, inputs, scales, variant);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const std::vector<Bits> got = run(reduce, type, op, inputs, scales, variant);
    hwy::SetSupportedTargetsForTest(0);
    const auto [wrong, right] = std::ranges::mismatch(got, expected);
    ASSERT_TRUE(wrong == got.end())
        << hwy::TargetName(target) << ", element " << wrong - got.begin() << ": " << std::hex
        << *wrong << " is not " << *right;
  }
}

TEST_P(EveryType, VectorKernelsMatchTheScalarOne) {
  for_random_cases(GetParam(), 4001, [&](ReduceOp op, const Columns& inputs, const auto& scales) {
    expect_vectors_match(GetParam(), op, inputs, scales);
    if (op >= ReduceOp::avg) expect_vectors_match(GetParam(), op, inputs, scales, {.fused = false});
  });
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryType, testing::ValuesIn(reference::kAllTypes),
                         [](const auto& test) { return std::string(name_of(test.param)); });

// Neighbours in this order are alike, so whole vectors stay on the fast path.
TEST(Kernels, VectorKernelsMatchOnEverySixteenBitValue) {
  std::mt19937_64 random(1);
  std::vector<Bits> all(65536);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = i;
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    for (const ReduceOp op : reference::kAllOps) {
      for (int round = 0; round < 6; ++round) {
        const auto picks = reference::random_elements(type, 3, random, round % 2 == 0);
        SCOPED_TRACE(testing::Message() << name_of(type) << " " << name_of(op) << " " << round);
        expect_vectors_match(type, op, {all, std::vector(all.size(), picks[2])}, picks);
      }
    }
  }
}

// These scales take a shorter way, but for the last, which is just beyond it.
TEST(Kernels, VectorKernelsMatchForScalesThatArePowersOfTwo) {
  std::mt19937_64 random(2);
  std::vector<Bits> all(65536);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = i;
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    for (const double scale : {1.0, 0x1p-1, 0x1p-3, 0x1p-14, 0x1p-15}) {
      for (int round = 0; round < 8; ++round) {
        std::vector<Bits> partners = all;
        // Half are near the scaled value, where ties lie.
        for (Bits& bits : partners) {
          const Bits near =
              to_element(type, from_element(type, bits) * scale) ^ (random() & 0x8FFFU);
          bits = round % 2 == 0 ? near : random() & 0xFFFFU;
        }
        SCOPED_TRACE(testing::Message() << name_of(type) << " " << scale << " " << round);
        expect_vectors_match(type, ReduceOp::premul_sum, {partners, all},
                             {to_element(type, 1), to_element(type, scale)});
      }
    }
  }
}

TEST(Kernels, CopyPastCacheTakesAnyAlignment) {
  std::vector<std::byte> from(300);
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(i % 255 + 1);
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t size : {0, 5, 64, 217}) {
      std::vector<std::byte> to(from.size());
      std::vector<std::byte> expected = to;
      std::copy_n(&from[3], size, &expected[offset]);
      copy_past_cache(&to[offset], &from[3], size);
      ASSERT_EQ(to, expected) << offset << " " << size;
    }
  }
}

}  // namespace
}  // namespace manyrank::kernels
