"""What Slurm tells a job's script, and what srun adds for each task of a step."""

import itertools
import os
import random
import socket
from collections.abc import Iterable, Mapping, Sequence

import psutil

from manyrank.cluster import labels, slurm_lists
from manyrank.cluster.hosts import Host


def new_job_id() -> int:
    """It has no 0: scripts make a port of its last digits, which a shell could read as octal."""
    return int("".join(random.SystemRandom().choices("123456789", k=6)))


def of_job(hosts: Sequence[Host], cpus: Sequence[int], job_id: int, name: str) -> dict[str, str]:
    return _named(
        {
            "JOBID JOB_ID": job_id,
            "JOB_NAME": name,
            "NNODES JOB_NUM_NODES": len(hosts),
            "NODELIST JOB_NODELIST": slurm_lists.compress([host.name for host in hosts]),
            "TASKS_PER_NODE": _counts(host.ranks for host in hosts),
            "JOB_CPUS_PER_NODE": _counts(cpus),
            "PRIO_PROCESS": 0,
            "JOB_UID": os.getuid(),
            "JOB_GID": os.getgid(),
            "JOB_USER": psutil.Process().username(),
            "JOB_PARTITION CLUSTER_NAME": "manyrank",
            "SUBMIT_DIR": os.getcwd(),
            "SUBMIT_HOST": socket.gethostname(),
        }
    )


def of_node(host: Host, cpus: int) -> dict[str, str]:
    """As the first node has them for the job's script."""
    values = {
        "PROCID LOCALID NODEID GTIDS": 0,
        "CPUS_ON_NODE": cpus,
        "GPUS_ON_NODE": host.devices,
        "TOPOLOGY_ADDR": host.name,
        "TOPOLOGY_ADDR_PATTERN": "node",
    }
    visible = listed(range(host.devices))
    return _named(values) | {"SLURMD_NODENAME": host.name, "CUDA_VISIBLE_DEVICES": visible}


def of_task(
    hosts: Sequence[Host], nodes: Sequence[int], rank: int, step: int, gpus: Sequence[int]
) -> dict[str, str]:
    """`hosts` are those of the step, and `nodes` has the index of each task's among them."""
    neighbours = [other for other, node in enumerate(nodes) if node == nodes[rank]]
    values = {
        "PROCID": rank,
        "LOCALID": neighbours.index(rank),
        "NODEID": nodes[rank],
        "GTIDS": listed(neighbours),
        "NTASKS NPROCS STEP_NUM_TASKS": len(nodes),
        "NNODES STEP_NUM_NODES": len(hosts),
        "STEP_NODELIST": slurm_lists.compress([host.name for host in hosts]),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": _counts(host.ranks for host in hosts),
        "STEPID STEP_ID": step,
        "STEP_GPUS": listed(gpus),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": labels.address_of(
            0, len(labels.node_names()) or len(hosts)
        ),
    }
    return _named(values) | {"CUDA_VISIBLE_DEVICES": listed(gpus)}


def listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _counts(counts: Iterable[int]) -> str:
    """Like 4(x2),1."""
    runs = [(count, len(list(run))) for count, run in itertools.groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def _named(values: Mapping[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for key, value in values.items() for name in key.split()}
