// The way of a call from a rank to the engine and back allocates nothing, once it has been taken.

#include <gtest/gtest.h>

#include <cstdlib>

#include "manyrank/run.h"

// The sanitizers bring these functions themselves, and count on having the only ones.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

static thread_local std::size_t allocations_of_this_thread = 0;

void* operator new(std::size_t size) {
  ++allocations_of_this_thread;
  if (void* const block = std::malloc(size)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, std::size_t /*size*/) noexcept {
  std::free(block);
}

namespace manyrank {
namespace {

// Never inlined, since the first call from each address allocates its site.
[[gnu::noinline]] void all_reduce(const Rank& rank, const float* in, float* out) {
  ncclAllReduce(in, out, 4, ncclFloat32, ncclSum, rank.comm(), rank.stream());
  rank.synchronize();
  EXPECT_FALSE(rank.is_aborted());
}

// Fibers share one thread, so its count covers all ranks and the engine.
std::size_t allocations_in_all_reduces(int ranks) {
  std::size_t counted = 0;
  const Report report = run({.ranks = ranks, .host = Host::fibers}, [&](Rank& rank) {
    const float* const in = rank.upload(std::vector<float>(4));
    float* const out = rank.upload(std::vector<float>(4));
    std::size_t before = 0;
    for (int call = 0; call < 1500; ++call) {
      if (call == 400) before = allocations_of_this_thread;
      if (call == 1400 && rank.index() == 0) counted = allocations_of_this_thread - before;
      all_reduce(rank, in, out);
    }
  });
  EXPECT_TRUE(report.findings.empty());
  return counted;
}

// Each collective as a whole still allocates, for its arithmetic and for the Match that checks
// keep.
TEST(Allocations, DoNotGrowWithTheNumberOfRanksInACall) {
  const std::size_t on_two = allocations_in_all_reduces(2);
  EXPECT_GT(on_two, 0);
  EXPECT_EQ(allocations_in_all_reduces(16), on_two);
}

}  // namespace
}  // namespace manyrank

#endif
