"""The usual calls of mpi4py, on three ranks. Real MPI and the stand-in must both pass."""

import mpi4py
import numpy as np

mpi4py.rc.threads = False
from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
rank, right, left = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
assert (world.size, MPI.COMM_SELF.allgather(rank)) == (3, [rank])


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


assert world.reduce(rank + 2, MPI.PROD, root=1) == (24 if rank == 1 else None)
assert world.allreduce([rank]) == [0, 1, 2]
assert world.allreduce((rank % 2, rank), MPI.MINLOC) == (0, 0)
assert world.allreduce((min(rank, 1), rank), MPI.MAXLOC) == (1, 1)
assert (world.scan(rank + 1), world.exscan(rank + 1)) == [(1, None), (3, 1), (6, 3)][rank]
assert world.alltoall([10 * rank + other for other in range(3)]) == [rank, rank + 10, rank + 20]
assert world.scatter("abc" if rank == 2 else None, root=2) == "abc"[rank]
assert raises(ValueError, lambda: MPI.COMM_SELF.scatter([1, 2]))
assert raises(MPI.Exception, lambda: world.bcast(0, root=3))

own, out = np.array([rank, 10.0 - rank]), np.zeros(2)
world.Allreduce(own, out, MPI.MAX)
assert out.tolist() == [2, 10]
world.Allreduce(MPI.IN_PLACE, [out, 1, MPI.DOUBLE])
assert out.tolist() == [6, 10]
world.Reduce(own, out if rank == 0 else None)
world.Bcast([out, MPI.DOUBLE])
assert out.tolist() == [3, 27]
table = np.zeros((3, 2))
world.Allgather(own, table)
assert table.tolist() == [[0, 10], [1, 9], [2, 8]]
world.Scatter(table[::-1].copy() if rank == 1 else None, out, root=1)
assert out.tolist() == [2 - rank, 8 + rank]
ragged = np.full(4, -1, np.int32)
world.Gatherv(np.full(rank, rank, np.int32), [ragged, [0, 1, 2], [0, 3, 0], MPI.INT], root=2)
assert ragged.tolist() == ([2, 2, -1, 1] if rank == 2 else [-1] * 4)
world.Allgatherv(np.full(rank, rank, np.int32), (ragged, [0, 1, 2]))
assert ragged[:3].tolist() == [1, 2, 2]
world.Scatterv([np.arange(6.0), (2, 2, 2), (4, 2, 0), MPI.DOUBLE], out)
assert out.tolist() == [4 - 2 * rank, 5 - 2 * rank]
world.Alltoall(np.arange(3, dtype=np.int32) + 10 * rank, ragged[:3])
assert ragged[:3].tolist() == [rank, rank + 10, rank + 20]

roomy = np.zeros(6)
world.Gather(own[1:], roomy)
assert roomy.tolist() == ([10, 0, 9, 0, 8, 0] if rank == 0 else [0] * 6)
world.Allgather(own[1:], roomy)
assert roomy.tolist() == [10, 0, 9, 0, 8, 0]
assert raises(MPI.Exception, lambda: world.Allreduce(out, out))
assert raises(MPI.Exception, lambda: world.Reduce(out, out, root=rank))
single = np.ones(1)
world.Allreduce(single, single)
assert single[0] == 3
for misplaced in (
    lambda: world.Reduce(MPI.IN_PLACE, out, root=right),
    lambda: world.Gather(MPI.IN_PLACE, table, root=right),
    lambda: world.Scatter(table, MPI.IN_PLACE, root=right),
):
    assert raises((MPI.Exception, TypeError), misplaced)

assert MPI.Intracomm(world) == world and MPI.Intracomm(world).allreduce(1) == 3
assert (MPI.Intracomm(), mpi4py.rc.initialize) == (MPI.COMM_NULL, True)
sent = [world.isend(bytes(size), right) for size in (32_000, 40_000, 40_000)]
received = world.irecv().wait(), world.irecv(41_000).wait(), world.recv()
assert list(map(len, received)) == [32_000, 40_000, 40_000]
MPI.Request.waitall(sent)
request = world.Isend(own, right)
world.Recv(out, left)
request.Wait()
own += 1
request.Wait()

twin = world.Dup()
twin.send("on the twin", right, tag=1)
for tag in (1, 2, 2):
    world.send((rank, tag, MPI.Wtime()), right, tag)
world.Barrier()
earlier, later = world.recv(source=left, tag=2), world.recv(source=left, tag=2)
assert earlier[:2] == later[:2] == (left, 2) and earlier[2] <= later[2]
status = MPI.Status()
assert world.probe(status=status) and (status.Get_source(), status.tag) == (left, 1)
assert (world.recv()[:2], twin.recv(), world.iprobe()) == ((left, 1), "on the twin", False)
twin.Free()
world.Barrier()
assert world.sendrecv(rank, right, source=left) == left
assert world.recv(source=MPI.PROC_NULL) is None
long = np.zeros(100_001)
MPI.Request.Waitall(
    [world.Irecv(long, left, 7), world.Isend(np.full(100_000, rank + 1.0), right, 7)], [status]
)
assert (long.sum(), status.Get_count(MPI.DOUBLE)) == (100_000 * (left + 1), 100_000)

pair = world.Split(MPI.UNDEFINED if rank == 1 else 5, key=-rank)
assert (pair == MPI.COMM_NULL) if rank == 1 else pair.allgather(rank) == [2, 0]
if rank:
    assert world.Create_group(world.group.Excl([0])).bcast(rank) == 1

# The senders may have ended before their messages are taken.
if rank:
    world.isend(rank * rank, 0, tag=9).wait()
else:
    assert sorted(MPI.Request.waitall([world.irecv(tag=9) for _ in range(2)])) == [1, 4]
print("checked")
