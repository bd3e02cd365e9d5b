"""What each launcher tells its ranks. Nothing more is set, so that no script leans on manyrank."""

import itertools
import os
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from manyrank.cluster import slurm_lists
from manyrank.cluster.hosts import Host

Launcher = Literal["torchrun", "mpirun", "srun", "horovodrun"]

AGENT_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"

# Each launcher's variables for the rank, the world size and the local rank. The first that is set
# wins, since an earlier launcher may run inside a later one, as torchrun does under srun.
PLACES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# Variables whose values are equal on all ranks of one launch, and seldom on two launches.
LAUNCH_MARKS = (
    "TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT PMIX_NAMESPACE SLURM_JOB_ID SLURM_STEP_ID"
    " HOROVOD_GLOO_RENDEZVOUS_PORT"
)


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    local_rank: int

    @classmethod
    def from_launcher(cls) -> "Place | None":
        for rank, size, local in PLACES:
            texts = [os.environ.get(name, "") for name in (rank, size, local)]
            if texts[0].isdecimal() and texts[1].isdecimal():
                return cls(int(texts[0]), int(texts[1]), int(texts[2 * texts[2].isdecimal()]))
        return None


def own_rank() -> str | None:
    place = Place.from_launcher()
    return os.environ.get("RANK", str(place.rank) if place else None)


def launch_mark() -> str:
    return " ".join(os.environ.get(name, "") for name in LAUNCH_MARKS.split())


def forget_launchers() -> None:
    """Removes an outer launcher's rank variables, which the new job's ranks must not inherit."""
    for name in itertools.chain(*PLACES):
        os.environ.pop(name, None)


class Launch:
    """The variables of one launch.

    `port` is that of the store that torchrun holds for its ranks.
    """

    def __init__(self, launcher: Launcher, hosts: Sequence[Host], port: int) -> None:
        self._launcher, self._hosts, self._port = launcher, hosts, port
        self._id = uuid.uuid4()
        # The node and the local rank of each rank.
        self.placements = [
            (node, local) for node, host in enumerate(hosts) for local in range(host.ranks)
        ]

    def variables(self, rank: int) -> dict[str, str]:
        values = getattr(self, f"_{self._launcher}")(rank, *self.placements[rank])
        return {name: str(value) for name, value in values.items()}

    def _torchrun(self, rank: int, node: int, local: int) -> dict[str, object]:
        return {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), len(self.placements)),
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": self._hosts[node].ranks,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": len(self._hosts),
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._port,
            "TORCHELASTIC_RUN_ID": self._id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            AGENT_STORE_VARIABLE: True,
        }

    def _mpirun(self, rank: int, node: int, local: int) -> dict[str, object]:
        sizes = ("OMPI_COMM_WORLD_SIZE", "OMPI_WORLD_SIZE", "OMPI_MCA_num_procs")
        return {
            **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), rank),
            **dict.fromkeys(sizes, len(self.placements)),
            **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK"), local),
            "OMPI_COMM_WORLD_LOCAL_SIZE": self._hosts[node].ranks,
            "OMPI_WORLD_LOCAL_SIZE": self._hosts[node].ranks,
            "OMPI_UNIVERSE_SIZE": sum(host.devices for host in self._hosts),
            "OMPI_NUM_APP_CTX": 1,
            "PMIX_HOSTNAME": self._hosts[node].name,
            "PMIX_NAMESPACE": f"manyrank-{self._id}",
        }

    def _srun(self, rank: int, node: int, local: int) -> dict[str, object]:
        host, first = self._hosts[node], rank - local
        runs = [
            (count, len(list(run)))
            for count, run in itertools.groupby(h.ranks for h in self._hosts)
        ]
        per_node = ",".join(
            f"{count}(x{times})" if times > 1 else str(count) for count, times in runs
        )
        devices = ",".join(map(str, range(host.devices)))
        values = {
            "PROCID": rank,
            "LOCALID": local,
            "NODEID": node,
            "GTIDS": ",".join(map(str, range(first, first + host.ranks))),
            "NTASKS NPROCS STEP_NUM_TASKS": len(self.placements),
            "NNODES JOB_NUM_NODES STEP_NUM_NODES": len(self._hosts),
            "NODELIST JOB_NODELIST STEP_NODELIST": slurm_lists.compress(
                [h.name for h in self._hosts]
            ),
            "TASKS_PER_NODE STEP_TASKS_PER_NODE JOB_CPUS_PER_NODE": per_node,
            "CPUS_ON_NODE": host.ranks,
            "GPUS_ON_NODE": host.devices,
            "STEP_GPUS": devices,
            "JOBID JOB_ID": self._id.int % 1_000_000 + 1,
            "STEPID STEP_ID PRIO_PROCESS": 0,
            "JOB_NAME": "python",
            "JOB_UID": os.getuid(),
            "JOB_GID": os.getgid(),
            "JOB_PARTITION CLUSTER_NAME": "manyrank",
            "SUBMIT_DIR": os.getcwd(),
            "SUBMIT_HOST": self._hosts[0].name,
            "TOPOLOGY_ADDR": host.name,
            "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": "127.0.0.1",
        }
        if len(runs) == 1:  # as under --ntasks-per-node
            values["NTASKS_PER_NODE"] = host.ranks
        return {
            f"SLURM_{name}": value for names, value in values.items() for name in names.split()
        } | {
            "SLURMD_NODENAME": host.name,
            "CUDA_VISIBLE_DEVICES": devices,
            "MANYRANK_PYTHON": sys.executable,
            "PATH": os.pathsep.join([str(Path(__file__).with_name("bin")), *os.get_exec_path()]),
        }

    def _horovodrun(self, rank: int, node: int, local: int) -> dict[str, object]:
        across = [index for index, host in enumerate(self._hosts) if host.ranks > local]
        return {
            "HOROVOD_HOSTNAME": self._hosts[node].name,
            "HOROVOD_RANK": rank,
            "HOROVOD_SIZE": len(self.placements),
            "HOROVOD_LOCAL_RANK": local,
            "HOROVOD_LOCAL_SIZE": self._hosts[node].ranks,
            "HOROVOD_CROSS_RANK": across.index(node),
            "HOROVOD_CROSS_SIZE": len(across),
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
        }
