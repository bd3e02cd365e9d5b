"""Communicators and groups, and how they are made."""

import os
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from manyrank.job_address import published_job
from manyrank.stand_ins.mpi import world
from manyrank.stand_ins.mpi.buffer_collectives import BufferCollectives
from manyrank.stand_ins.mpi.channel import SELF
from manyrank.stand_ins.mpi.constants import UNDEFINED
from manyrank.stand_ins.mpi.errors import Partial
from manyrank.stand_ins.mpi.object_collectives import ObjectCollectives
from manyrank.stand_ins.mpi.point_to_point import PointToPoint


class Group(Partial):
    def __init__(self, members: list[int]) -> None:
        self.members = members

    def Get_rank(self) -> int:
        own = world.current().rank
        return self.members.index(own) if own in self.members else UNDEFINED

    def Get_size(self) -> int:
        return len(self.members)

    rank, size = property(Get_rank), property(Get_size)

    def Incl(self, ranks: Iterable[int]) -> "Group":
        return Group([self.members[rank] for rank in ranks])

    def Excl(self, ranks: Iterable[int]) -> "Group":
        return self.Incl(sorted(set(range(self.size)) - set(ranks)))

    def Free(self) -> None:
        self.members = []


class Comm(ObjectCollectives, BufferCollectives, PointToPoint):
    def __bool__(self) -> bool:
        return self._members != []

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Comm):
            return False
        return self._path == other._path if self and other else not self and not other

    def __hash__(self) -> int:
        return hash(self._path)

    def Get_group(self) -> Group:
        return Group(self._all())

    group = property(Get_group)

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        return self._split("Split()", color, key)

    def Split_type(self, split_type: int, key: int = 0, info: Any = None) -> "Comm":
        color = UNDEFINED if split_type == UNDEFINED else published_job().node
        return self._split("Split_type()", color, key)

    def Dup(self, info: Any = None) -> "Comm":
        return self._split("Dup()", 0, 0)

    Clone = Dup

    def Create(self, group: Group) -> "Comm":
        color = UNDEFINED if group.rank == UNDEFINED else group.members[0]
        return self._split("Create()", color, group.rank)

    def Create_group(self, group: Group, tag: int = 0) -> "Comm":
        """Only the group's members need call it."""
        if group.rank == UNDEFINED:
            return COMM_NULL
        return Comm._at(_child_of(f"{self._path}/{group.members}"), list(group.members))

    def Free(self) -> None:
        self._members = []

    free = Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """MPI ends the other ranks too, so this must be a failure, whatever the code."""
        world.current().join()
        print(f"rank {world.current().rank} calls MPI Abort({errorcode})", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(errorcode % 256 or 1)

    def _split(self, call: str, color: int, key: int) -> "Comm":
        path, requests = _child_of(self._path), enumerate(self._exchange(call, (color, key)))
        if color == UNDEFINED:
            return COMM_NULL
        order = sorted((key, index) for index, (other, key) in requests if other == color)
        return Comm._at(f"{path}:{color}", [self._all()[index] for _, index in order])


def _child_of(path: str) -> str:
    children = world.current().children
    children[path] += 1
    return f"{path}/{children[path]}"


COMM_WORLD, COMM_SELF, COMM_NULL = Comm._at(""), Comm._at(SELF), Comm()
