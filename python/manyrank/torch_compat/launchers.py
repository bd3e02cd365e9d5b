"""Watches the real launchers that a submitted job runs: torchrun, DeepSpeed's and mp.spawn."""

import os
import sys
from collections.abc import Callable
from typing import Any

from manyrank.cluster import arrivals, labels, mistakes, running_ranks
from manyrank.cluster.job_folder import JobFolder
from manyrank.cluster.mistakes import OwnTask
from manyrank.cluster.wording import counted
from manyrank.job_address import published_job
from manyrank.torch_compat import absent_ranks, meetings
from manyrank.torch_compat.registry import Patches

REASON = "a launcher's mistake would be a hang on a cluster"
TORCHRUN = Patches(REASON, after_import="torch.distributed.launcher.api")
DEEPSPEED = Patches(REASON, after_import="deepspeed.launcher.runner")
SPAWN = Patches(REASON)

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")

_end_waits: list[Callable[[], object]] = []


def install(folder: JobFolder) -> None:
    for patches in (TORCHRUN, DEEPSPEED, SPAWN):
        patches.apply(folder)
    if not running_ranks.are_all_running():
        absent_ranks.TORCHRUN.apply()
    for name in INTERFACE_VARIABLES:
        if os.environ.get(name, "lo") != "lo":
            folder.notice(f"{name}={os.environ[name]} was ignored: the nodes use the loopback")
        os.environ[name] = "lo"


@TORCHRUN.wrap("torch.distributed.launcher.api.launch_agent")
def _launch_agent(
    folder: JobFolder, launch: Callable[..., Any], /, config: Any, *args: Any, **options: Any
) -> Any:
    meetings.is_launcher = True
    nodes, task = len(folder.allocation().hosts), OwnTask.of_this_process()
    if task and all(task.tasks_by_node) and config.min_nodes > sum(task.tasks_by_node):
        mistakes.report(
            f"torchrun waits for {counted(config.min_nodes, 'node')}, but the job has {nodes}, and"
            f" {task.step_name} starts it {counted(sum(task.tasks_by_node), 'time')}",
            "Give --nnodes the job's number of nodes, or ask the scheduler for more.",
        )
    mistakes.check_launcher_in_task(
        "torchrun",
        {published_job().node: config.nproc_per_node},
        own_world=repr(args[:2]) if config.max_nodes == 1 else "",
    )
    absent_ranks.leave_out_nodes(config, nodes)
    meeting = f"{config.rdzv_endpoint.rpartition(':')[2]} {config.run_id}"
    _end_waits.append(
        arrivals.arrive(arrivals.Arrival(meeting, config.min_nodes, "torchrun", "node"))
    )
    try:
        return launch(config, *args, **options)
    except Exception as error:
        if not task:  # or else its step fails
            why = f"it raised {type(error).__name__}"
            mistakes.note_failed_step(folder, "torchrun", mistakes.Site(), why)
        raise


@TORCHRUN.wrap("torch.distributed.elastic.agent.server.api.SimpleElasticAgent._rendezvous")
def _meet(folder: JobFolder, meet: Callable[..., None], /, *args: Any, **options: Any) -> None:
    meet(*args, **options)
    while _end_waits:
        _end_waits.pop()()


@TORCHRUN.wrap(
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend._matches_machine_hostname"
)
def _is_own_node(folder: JobFolder, matches: Callable[[str], bool], /, host: str) -> bool:
    """torchrun takes every loopback address for its own node's."""
    node = meetings.node_meant_by(host)
    return matches(host) if node is None else node == published_job().node


@DEEPSPEED.wrap("deepspeed.launcher.runner.encode_world_info")
def _plan_deepspeed(
    folder: JobFolder, encode: Callable[..., str], /, world_info: dict[str, list[int]]
) -> str:
    nodes = len(folder.allocation().hosts)
    if len(world_info) > nodes:
        mistakes.report(
            f"deepspeed waits for {counted(len(world_info), 'node')}, but the job has {nodes}",
            "Make its host file of the job's own list of hosts.",
        )
    own = published_job().node
    slots = [slots for host, slots in world_info.items() if labels.node_of(host) in (own, None)]
    mistakes.check_launcher_in_task(
        "deepspeed",
        {own: max(map(len, slots), default=0)},
        own_world=repr(sys.argv) if len(world_info) == 1 else "",
    )
    return encode(world_info)


@SPAWN.wrap(
    "torch.multiprocessing.spawn.start_processes", also="torch.multiprocessing.start_processes"
)
def _spawn(
    folder: JobFolder,
    start: Callable[..., Any],
    /,
    fn: Any,
    args: Any = (),
    nprocs: int = 1,
    *rest: Any,
    **options: Any,
) -> Any:
    """With a process for each GPU, they are meant to be ranks."""
    job = published_job()
    if nprocs == job.devices and not meetings.is_launcher:
        mistakes.check_launcher_in_task("mp.spawn", {job.node: nprocs})
    return start(fn, args, nprocs, *rest, **options)
