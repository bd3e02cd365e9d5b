// Unit tests of NCCL code, on any machine.

#include <manyrank/gtest.h>

namespace {

// The code under test: each rank passes a number to the next.
void pass_on(const int* in, int* out, ncclComm_t comm, cudaStream_t stream, bool grouped) {
  int rank = 0;
  int size = 0;
  ncclCommUserRank(comm, &rank);
  ncclCommCount(comm, &size);
  if (grouped) ncclGroupStart();
  ncclSend(in, 1, ncclInt, (rank + 1) % size, comm, stream);
  ncclRecv(out, 1, ncclInt, (rank + size - 1) % size, comm, stream);
  if (grouped) ncclGroupEnd();
}

}  // namespace

MANYRANK_TEST(Ring, PassesToNeighbour, 1, 2, 7) {
  int* const out = rank.upload<int>({-1});
  pass_on(rank.upload<int>({rank.index()}), out, rank.comm(), rank.stream(), true);
  EXPECT_EQ(rank.download(out, 1)[0], (rank.index() + rank.size() - 1) % rank.size());
}

MANYRANK_TEST_FINDS(Ring, HangsWithoutAGroup, deadlock, 4) {
  pass_on(rank.upload<int>({0}), rank.upload<int>({0}), rank.comm(), rank.stream(), false);
  rank.synchronize();
}
