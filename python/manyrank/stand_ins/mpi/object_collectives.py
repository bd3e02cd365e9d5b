"""The collectives whose names begin in lower case, which take Python objects."""

from collections.abc import Callable, Iterable
from typing import Any

from manyrank.stand_ins.mpi.channel import Channel
from manyrank.stand_ins.mpi.constants import SUM, fold, name_of

Combine = Callable[[Any, Any], Any]


class ObjectCollectives(Channel):
    def barrier(self) -> None:
        self._exchange("barrier()", None)

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        return self._exchange(f"bcast({root=})", obj if self.rank == root else None, root)[root]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        gathered = self._exchange(f"gather({root=})", sendobj, root)
        return gathered if self.rank == root else None

    def allgather(self, sendobj: Any) -> list[Any]:
        return self._exchange("allgather()", sendobj)

    def scatter(self, sendobj: Any = None, root: int = 0) -> Any:
        own = self._one_each("scatter", sendobj) if self.rank == root else None
        return self._exchange(f"scatter({root=})", own, root)[root][self.rank]

    def alltoall(self, sendobj: Any) -> list[Any]:
        sent = self._exchange("alltoall()", self._one_each("alltoall", sendobj))
        return [items[self.rank] for items in sent]

    def reduce(self, sendobj: Any, op: Combine = SUM, root: int = 0) -> Any:
        values = self._exchange(f"reduce({name_of(op)}, {root=})", sendobj, root)
        return fold(op, values) if self.rank == root else None

    def allreduce(self, sendobj: Any, op: Combine = SUM) -> Any:
        return fold(op, self._exchange(f"allreduce({name_of(op)})", sendobj))

    def scan(self, sendobj: Any, op: Combine = SUM) -> Any:
        return fold(op, self._exchange(f"scan({name_of(op)})", sendobj)[: self.rank + 1])

    def exscan(self, sendobj: Any, op: Combine = SUM) -> Any:
        earlier = self._exchange(f"exscan({name_of(op)})", sendobj)[: self.rank]
        return fold(op, earlier) if earlier else None

    def _one_each(self, call: str, given: Iterable[Any] | None) -> list[Any]:
        items = [None] * self.size if given is None else list(given)
        if len(items) != self.size:
            raise ValueError(
                f"{call} expects {self.size} items, one for each rank, not {len(items)}"
            )
        return items
