"""The processes that a rank starts, such as a checkpoint writer or those of mp.spawn."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from manyrank.cluster import labels
from manyrank.cluster.variables import AGENT_STORE_VARIABLE
from manyrank.torch_compat.failures import CLAIM_VARIABLE
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import is_installed, native
from manyrank.variable_names import FORKED_RANK_VARIABLE, WORLD_MEMBER_VARIABLE

SPAWN_CURE = (
    "a script that starts its own ranks needs no `manyrank run`:"
    " use `MANYRANK_DEVICES=N python SCRIPT`, or `manyrank exec --devices N -- python SCRIPT`"
)

STORE = Patches("under `manyrank run`, the job's host serves the ranks' store")
SPAWN = Patches("the children of a rank that is in no world are likely meant to be the ranks")
MASTER = Patches("only torchrun sets MASTER_ADDR and MASTER_PORT")


@dataclass(frozen=True)
class ForkedRank:
    """The rank that this process is, or descends from."""

    process: int
    store_port: int
    ranks_on_node: int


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


def port_of_hosts_store() -> int | None:
    forked = _forked_rank()
    return forked.store_port if forked else None


def _forked_rank() -> ForkedRank | None:
    text = os.environ.get(FORKED_RANK_VARIABLE)
    return ForkedRank(*map(int, text.split())) if text else None


def install() -> None:
    """For a forked rank and its descendants. Elsewhere it does nothing."""
    if not (forked := _forked_rank()):
        return
    STORE.apply(forked)
    if is_installed():
        SPAWN.apply(forked)


def supply_master(store_port: int, launcher: str) -> None:
    """Call in a rank that the host has forked, in the manner of `launcher`."""
    if launcher != "torchrun":
        MASTER.apply(store_port, launcher)


@MASTER.edit("torch.distributed.rendezvous._rendezvous_handlers")
def _default_master(store_port: int, launcher: str, handlers: dict[str, Any]) -> None:
    from_variables = handlers["env"]

    def as_a_batch_script_would(*args: Any, **kwargs: Any) -> Any:
        if not {"MASTER_ADDR", "MASTER_PORT"} & os.environ.keys():
            address = labels.address_of(0, len(labels.node_names()))
            os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(store_port))
            native().notice(
                f"{launcher} sets no MASTER_ADDR or MASTER_PORT: export them on a cluster"
            )
        return from_variables(*args, **kwargs)

    handlers["env"] = as_a_batch_script_would


@STORE.wrap("torch.distributed.rendezvous._create_c10d_store")
def _create_store(
    forked: ForkedRank,
    create: Callable[..., Any],
    /,
    hostname: str,
    port: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A script that names its own port would wait there forever for the launcher's store."""
    os.environ[AGENT_STORE_VARIABLE] = str(port == forked.store_port)
    return create(hostname, port, *args, **kwargs)


@SPAWN.wrap("torch.multiprocessing.ProcessContext.__init__")
def _notice_spawn(
    forked: ForkedRank, create: Callable[..., None], /, *args: Any, **options: Any
) -> None:
    if WORLD_MEMBER_VARIABLE not in os.environ:
        native().notice(f"a rank has called mp.spawn; {SPAWN_CURE}")
    create(*args, **options)


@SPAWN.wrap("torch.distributed.distributed_c10d.rendezvous")
def _refuse_a_world_for_each_rank(
    forked: ForkedRank,
    rendezvous: Callable[..., Any],
    /,
    url: str,
    rank: int = -1,
    *args: Any,
    **options: Any,
) -> Any:
    # A child may do its parent's work, under its parent's rank.
    asked = os.environ.get("RANK") if rank == -1 else str(rank)
    is_new = os.getpid() != forked.process and asked not in (None, os.environ.get(CLAIM_VARIABLE))
    if is_new and forked.ranks_on_node > 1 and WORLD_MEMBER_VARIABLE not in os.environ:
        # The job reports the failure only of a process that has told it a rank.
        native().identify("", int(asked or 0), 0)
        raise RuntimeError(
            f"each of {forked.ranks_on_node} ranks would start a world of its own; {SPAWN_CURE}"
        )
    return rendezvous(url, rank, *args, **options)
