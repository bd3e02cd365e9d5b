"""Keeps launchers and stores from waiting for the ranks that a dry run leaves out."""

import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from manyrank.cluster import running_ranks
from manyrank.job_address import published_job
from manyrank.torch_compat.registry import Patches

REASON = "a dry run of a large job starts only some of its ranks"
PATCHES = Patches(REASON)
TORCHRUN = Patches(REASON, after_import="torch.distributed.launcher.api")
CHECKPOINTS = Patches(REASON, after_import="torch.distributed.checkpoint")

# This launcher's node, and how many its launch has, if it meets only those that run.
_launch: dict[str, int] = {}


def install() -> None:
    PATCHES.apply()
    CHECKPOINTS.apply()
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # its checks are Gloo calls of all ranks
        dist.set_debug_level(dist.DebugLevel.INFO)


@CHECKPOINTS.wrap("torch.distributed.checkpoint.default_planner._validate_global_plan")
def _accept_plan(validate: Callable[..., Any], /, plans: list[Any], metadata: Any) -> Any:
    """The shards of the absent ranks are missing from it. Releases differ in how they say yes."""
    return validate([], dataclasses.replace(metadata, state_dict_metadata={}))


@CHECKPOINTS.wrap("torch.distributed.checkpoint.default_planner.dedup_save_plans")
def _share_out_items(share_out: Callable[..., Any], /, plans: list[Any], *args: Any) -> Any:
    """An absent rank's plan is a copy of another's. What it got to write would be missing."""
    if not dist.is_initialized() or len(plans) != dist.get_world_size():
        return share_out(plans, *args)  # the places in a smaller group are not the job's ranks
    running = set(running_ranks.among(range(len(plans))))
    kept = [
        plan if rank in running else dataclasses.replace(plan, items=[])
        for rank, plan in enumerate(plans)
    ]
    return share_out(kept, *args)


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
    if dist.is_initialized() and (rank, ranks) != (dist.get_rank(), dist.get_world_size()):
        return create(host, port, rank, ranks, *args, **options)  # it numbers its members itself
    if not running_ranks.among([rank]):
        _end_absent_process()
    return create(host, port, rank, len(running_ranks.among(range(ranks))), *args, **options)


@PATCHES.wrap("torch.distributed.distributed_c10d._store_based_barrier")
def _wait_for_members(wait: Callable[..., None], /, *args: Any, **options: Any) -> None:
    """With TORCH_DIST_INIT_BARRIER, it would count the members of each new group."""


def leave_out_nodes(config: Any, nodes: int) -> None:
    """Makes torchrun meet only the nodes that run, of a job that has `nodes`."""
    if running_ranks.are_all_running() or config.max_nodes == 1 or config.min_nodes > nodes:
        return
    size, job = config.nproc_per_node, published_job()
    if size != job.devices:
        raise NotImplementedError(
            f"torchrun starts {size} ranks on nodes of {job.devices} GPUs, so a dry run cannot tell"
            f" which nodes to leave out: add --devices {size}, or --run-ranks all"
        )
    is_static = config.rdzv_backend == "static"
    node = int(config.rdzv_configs["rank"]) if is_static else job.node
    _launch.update(node=node, nodes=min(config.max_nodes, nodes))
    running = sorted({rank // size for rank in running_ranks.among(range(_launch["nodes"] * size))})
    if node not in running:
        _end_absent_process()
    config.min_nodes = config.max_nodes = len(running)
    if is_static:
        config.rdzv_configs["rank"] = running.index(node)


def _end_absent_process() -> NoReturn:
    sys.stdout.flush()
    os._exit(0)


@TORCHRUN.wrap("torch.distributed.elastic.agent.server.local_elastic_agent.start_processes")
def _start_workers(
    start: Callable[..., Any], /, *, envs: dict[int, dict[str, str]], **options: Any
) -> Any:
    """The nodes that have met are fewer than the job's, so their numbers are not the workers'."""
    for local, own in envs.items():
        if _launch:
            node, nodes = _launch["node"], _launch["nodes"]
            rank, ranks = str(node * len(envs) + local), str(nodes * len(envs))
            own.update(RANK=rank, ROLE_RANK=rank, GROUP_RANK=str(node))
            own.update(WORLD_SIZE=ranks, ROLE_WORLD_SIZE=ranks, GROUP_WORLD_SIZE=str(nodes))
        is_absent = not running_ranks.among([int(own["RANK"])])
        own["PYTHONPATH"] = running_ranks.python_path(os.environ.get("PYTHONPATH", ""), is_absent)
    return start(envs=envs, **options)
