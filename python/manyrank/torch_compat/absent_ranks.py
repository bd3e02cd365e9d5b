"""Keeps launchers and stores from waiting for the ranks that a dry run leaves out."""

import os
import sys
from collections.abc import Callable
from typing import Any

from manyrank.cluster import running_ranks
from manyrank.job_address import published_job
from manyrank.torch_compat.registry import Patches

REASON = "a dry run of a large job starts only some of its ranks"
PATCHES = Patches(REASON)
TORCHRUN = Patches(REASON, after_import="torch.distributed.launcher.api")

# This launcher's node, and how many nodes its launch has with those that do not run.
_launch = {"node": 0, "nodes": 1}


@PATCHES.wrap("torch.distributed.rendezvous._create_c10d_store")
def _create_store(
    create: Callable[..., Any],
    /,
    host: str,
    port: int,
    rank: int,
    ranks: int,
    *args: Any,
    **options: Any,
) -> Any:
    """A launcher that manyrank does not know has started all ranks. The absent ones end here."""
    if not running_ranks.among([rank]):
        sys.stdout.flush()
        os._exit(0)
    return create(host, port, rank, len(running_ranks.among(range(ranks))), *args, **options)


@PATCHES.wrap("torch.distributed.distributed_c10d._store_based_barrier")
def _wait_for_members(wait: Callable[..., None], /, *args: Any, **options: Any) -> None:
    """With TORCH_DIST_INIT_BARRIER, it would count the members of each new group."""


def leave_out_nodes(config: Any, nodes: int) -> None:
    """Makes torchrun meet only the nodes that run, of a job that has `nodes`."""
    if running_ranks.are_all_running() or config.max_nodes == 1 or config.min_nodes > nodes:
        return
    size = config.nproc_per_node
    is_static = config.rdzv_backend == "static"
    node = int(config.rdzv_configs["rank"]) if is_static else published_job().node
    _launch.update(node=node, nodes=min(config.max_nodes, nodes))
    running = sorted({rank // size for rank in running_ranks.among(range(_launch["nodes"] * size))})
    config.min_nodes = config.max_nodes = len(running)
    if is_static and node in running:
        config.rdzv_configs["rank"] = running.index(node)


@TORCHRUN.wrap("torch.distributed.elastic.agent.server.local_elastic_agent.start_processes")
def _start_workers(
    start: Callable[..., Any], /, *, envs: dict[int, dict[str, str]], **options: Any
) -> Any:
    """The nodes that have met are fewer than the job's, so their numbers are not the workers'."""
    node, nodes, size = _launch["node"], _launch["nodes"], len(envs)
    for local, own in envs.items():
        rank, ranks = node * size + local, nodes * size
        own.update(RANK=str(rank), ROLE_RANK=str(rank), GROUP_RANK=str(node))
        own.update(WORLD_SIZE=str(ranks), ROLE_WORLD_SIZE=str(ranks), GROUP_WORLD_SIZE=str(nodes))
        if not running_ranks.among([rank]):
            own["PYTHONPATH"] = running_ranks.path_of_absent(os.environ.get("PYTHONPATH"))
    return start(envs=envs, **options)
