"""The collectives whose names begin in upper case, which take buffers."""

from functools import partialmethod
from typing import Any

from manyrank.stand_ins.mpi.buffers import blocks, combine, describe, elements, fill, is_same_memory
from manyrank.stand_ins.mpi.channel import Channel
from manyrank.stand_ins.mpi.constants import IN_PLACE, SUM, Op, name_of
from manyrank.stand_ins.mpi.errors import MpiError


class BufferCollectives(Channel):
    """`ending` is "v" for the forms in which the ranks' counts may differ."""

    def Barrier(self) -> None:
        self._exchange("barrier()", None)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        own, is_root = elements(buf), self.rank == root
        call = f"Bcast({own.nbytes} bytes, {root=})"
        data = self._exchange(call, own if is_root else None, root)[root]
        if not is_root:
            fill(own, data)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        self._check_in_place("Reduce", sendbuf, root)
        if self.rank == root:
            _check_apart("Reduce", sendbuf, recvbuf)
        arrays = self._operands("Reduce", sendbuf, recvbuf, op, root)
        if self.rank == root:
            fill(elements(recvbuf), combine(op, arrays))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        if len(elements(recvbuf)) > 1:  # Open MPI lets a single element pass
            _check_apart("Allreduce", sendbuf, recvbuf)
        fill(elements(recvbuf), combine(op, self._operands("Allreduce", sendbuf, recvbuf, op)))

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        arrays = self._operands("Scan", sendbuf, recvbuf, op)
        fill(elements(recvbuf), combine(op, arrays[: self.rank + 1]))

    def _check_in_place(self, call: str, buffer: Any, root: int) -> None:
        if buffer is IN_PLACE and self.rank != root:
            raise MpiError(f"MPI {call} takes IN_PLACE only at its root, which is rank {root}")

    def _operands(
        self, call: str, sendbuf: Any, recvbuf: Any, op: Op, root: int | None = None
    ) -> list[Any]:
        own = elements(recvbuf if sendbuf is IN_PLACE else sendbuf)
        terms = [describe(own), name_of(op)] + [f"{root=}"] * (root is not None)
        return self._exchange(f"{call}({', '.join(terms)})", own, root or 0)

    def _gather(self, ending: str, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._check_in_place(f"Gather{ending}", sendbuf, root)
        targets = blocks(recvbuf, self.size, bool(ending)) if self.rank == root else []
        # From four ranks on, Open MPI's Gather puts blocks that are too short in the wrong places.
        may_be_shorter = bool(ending) or self.size < 4
        self._collect(f"Gather{ending}({root=})", sendbuf, targets, root, may_be_shorter)

    def _allgather(self, ending: str, sendbuf: Any, recvbuf: Any) -> None:
        self._collect(f"Allgather{ending}()", sendbuf, blocks(recvbuf, self.size, bool(ending)))

    def _collect(
        self,
        call: str,
        sendbuf: Any,
        targets: list[Any],
        root: int = 0,
        may_be_shorter: bool = True,
    ) -> None:
        own = targets[self.rank] if sendbuf is IN_PLACE else elements(sendbuf)
        for target, data in zip(targets, self._exchange(call, own, root), strict=False):
            fill(target, data, may_be_shorter)

    def _scatter(self, ending: str, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._check_in_place(f"Scatter{ending}", recvbuf, root)
        own = blocks(sendbuf, self.size, bool(ending)) if self.rank == root else None
        data = self._exchange(f"Scatter{ending}({root=})", own, root)[root][self.rank]
        if recvbuf is not IN_PLACE:
            fill(elements(recvbuf), data)

    def _alltoall(self, ending: str, sendbuf: Any, recvbuf: Any) -> None:
        targets = blocks(recvbuf, self.size, bool(ending))
        own = targets if sendbuf is IN_PLACE else blocks(sendbuf, self.size, bool(ending))
        for target, sent in zip(targets, self._exchange(f"Alltoall{ending}()", own), strict=True):
            fill(target, sent[self.rank])

    Gather, Gatherv = partialmethod(_gather, ""), partialmethod(_gather, "v")
    Allgather, Allgatherv = partialmethod(_allgather, ""), partialmethod(_allgather, "v")
    Scatter, Scatterv = partialmethod(_scatter, ""), partialmethod(_scatter, "v")
    Alltoall, Alltoallv = partialmethod(_alltoall, ""), partialmethod(_alltoall, "v")


def _check_apart(call: str, sendbuf: Any, recvbuf: Any) -> None:
    if sendbuf is not IN_PLACE and is_same_memory(elements(sendbuf), elements(recvbuf)):
        raise MpiError(f"MPI {call} sends from the buffer that it receives in: use MPI.IN_PLACE")
