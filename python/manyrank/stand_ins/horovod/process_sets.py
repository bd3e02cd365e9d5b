"""Process sets: subsets of the ranks that make calls of their own."""

import operator
from collections.abc import Iterable
from typing import Any

from manyrank.stand_ins.horovod.errors import Missing
from manyrank.stand_ins.horovod.session import DYNAMIC_VARIABLE, current


class ProcessSet:
    process_set_id: int | None = None  # None until it is registered
    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            raise Missing("process sets from MPI communicators: pass a list of ranks")
        self._ranks = sorted(map(operator.index, ranks_or_comm))

    @property
    def ranks(self) -> list[int]:
        return list(range(current().size)) if self.process_set_id == 0 else self._ranks

    def size(self) -> int | None:
        if self.process_set_id is None:
            return None
        return len(current().members_of(self.process_set_id))

    def rank(self) -> int | None:
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {current().rank} is not in the process set {self.ranks}")
        return current().members_of(self.process_set_id).index(current().rank)

    def included(self) -> bool:
        return current().rank in self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def add_process_set(process_set: Any) -> ProcessSet:
    """All ranks call it, members or not."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    session, members = current(), tuple(added.ranks)
    _require_dynamic()
    session.check_members(members)
    if members in session.process_sets.values():
        raise ValueError(f"there is already a process set of the ranks {added.ranks}")
    added.process_set_id = session.add_process_set(members)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    number = process_set.process_set_id
    if not number or number not in current().process_sets:
        return False
    _require_dynamic()
    current().remove_process_set(number)
    process_set.process_set_id = None
    return True


def _require_dynamic() -> None:
    if not current().has_dynamic_sets:
        raise ValueError(
            f'to add or remove process sets, call hvd.init(process_sets="dynamic"), or set'
            f" {DYNAMIC_VARIABLE}=1 before hvd.init()"
        )
