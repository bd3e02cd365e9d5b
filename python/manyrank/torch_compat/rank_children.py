"""The processes that a rank starts, such as a checkpoint writer or those of mp.spawn."""

import functools
import os
import sys
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from manyrank import torch_compat
from manyrank.cluster.variables import AGENT_STORE_VARIABLE
from manyrank.launch.settings import FORKED_RANK_VARIABLE, WORLD_MEMBER_VARIABLE
from manyrank.torch_compat.failures import CLAIM_VARIABLE

SPAWN_CURE = (
    "a script that starts its own ranks needs no `manyrank run`:"
    " use `MANYRANK_DEVICES=N python SCRIPT`, or `manyrank exec --devices N -- python SCRIPT`"
)


def become_parent(store_port: int, ranks_on_node: int) -> None:
    """Call in a rank that the host has forked. `store_port` is that of the host's store."""
    os.environ[FORKED_RANK_VARIABLE] = f"{os.getpid()} {store_port} {ranks_on_node}"
    install()


def note_world() -> None:
    """This process has joined a world as one of its ranks."""
    os.environ[WORLD_MEMBER_VARIABLE] = str(os.getpid())


def serves_a_rank() -> bool:
    """Whether this process descends from one that was a rank of a world by then."""
    return os.environ.get(WORLD_MEMBER_VARIABLE) not in (None, str(os.getpid()))


def install() -> None:
    """For a forked rank and its descendants. Elsewhere it does nothing."""
    if FORKED_RANK_VARIABLE not in os.environ:
        return
    rank_process, store_port, ranks_on_node = map(int, os.environ[FORKED_RANK_VARIABLE].split())
    _lend_store(store_port)
    if torch_compat.is_installed():
        _watch_spawn(rank_process, ranks_on_node)


def _lend_store(own_port: int) -> None:
    """A script that names its own port would wait there forever for the launcher's store."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        os.environ[AGENT_STORE_VARIABLE] = str(port == own_port)
        return create(hostname, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def _watch_spawn(rank_process: int, ranks_on_node: int) -> None:
    """Children of a rank that is in no world are likely meant to be the ranks."""
    context = torch.multiprocessing.ProcessContext
    create, meet = context.__init__, c10d.rendezvous

    @functools.wraps(create)
    def create_with_notice(*args: Any, **options: Any) -> None:
        if WORLD_MEMBER_VARIABLE not in os.environ:
            torch_compat.native().notice(f"a rank has called mp.spawn; {SPAWN_CURE}")
        create(*args, **options)

    @functools.wraps(meet)
    def meet_once_on_a_node(url: str, rank: int = -1, *args: Any, **options: Any) -> Any:
        # A child may do its parent's work, under its parent's rank.
        asked = os.environ.get("RANK") if rank == -1 else str(rank)
        is_new = os.getpid() != rank_process and asked not in (None, os.environ.get(CLAIM_VARIABLE))
        if is_new and ranks_on_node > 1 and WORLD_MEMBER_VARIABLE not in os.environ:
            torch_compat.native().identify(
                "", int(asked or 0), 0
            )  # so that this error is the finding
            raise RuntimeError(
                f"each of {ranks_on_node} ranks would start a world of its own; {SPAWN_CURE}"
            )
        return meet(url, rank, *args, **options)

    context.__init__, c10d.rendezvous = create_with_notice, meet_once_on_a_node
