"""This rank's place in COMM_WORLD, and what its communicators share."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from manyrank.cluster.variables import PLACES, launch_mark
from manyrank.torch_compat import failures, state
from manyrank.torch_compat.world import World


@dataclass
class MpiWorld:
    rank: int
    size: int
    name: str
    channels: dict[str, Any] = field(default_factory=dict)  # by the communicator's path
    children: Counter[str] = field(default_factory=Counter)  # how many each path has had
    mailbox: Any = None
    has_joined: bool = False
    is_finalized: bool = False

    def join(self) -> None:
        """At the first communication, since a child process that only imports mpi4py is no rank."""
        if not self.has_joined:
            self.has_joined = True
            state.native().identify(self.name, self.rank, self.size)
            failures.offer_stack_if_main()


def current() -> MpiWorld:
    if "mpi" not in World.stand_in_state:
        World.stand_in_state["mpi"] = MpiWorld(*_place(), f"mpi {launch_mark()}")
    world: MpiWorld = World.stand_in_state["mpi"]
    return world


def _place() -> tuple[int, int]:
    """torchrun's variables mean nothing to MPI, and a process outside a step is a world of one."""
    for rank, size, _ in PLACES:
        texts = os.environ.get(rank, ""), os.environ.get(size, "")
        if rank != "RANK" and all(map(str.isdecimal, texts)):
            return int(texts[0]), int(texts[1])
    return 0, 1
