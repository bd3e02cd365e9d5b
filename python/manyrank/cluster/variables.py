"""What each launcher tells its ranks. Nothing more is set, so that no script leans on manyrank."""

import itertools
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from manyrank.cluster import labels, slurm_variables
from manyrank.cluster.hosts import Host

Launcher = Literal["torchrun", "mpirun", "srun", "horovodrun"]

AGENT_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"
ERROR_HANDLING_VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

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


@dataclass(frozen=True)
class LaunchOptions:
    role: str = "default"
    run_id: str = ""
    has_asked_per_node: bool = False  # for a number of ranks on each node


class Launch:
    """The variables of one launch.

    `port` is that of the store that torchrun holds for its ranks. `nodes` has each rank's index
    among the hosts, if the ranks do not fill them in order.
    """

    def __init__(
        self,
        launcher: Launcher,
        hosts: Sequence[Host],
        port: int,
        options: LaunchOptions | None = None,
        nodes: Sequence[int] = (),
    ) -> None:
        self._launcher, self._hosts, self._port = launcher, hosts, port
        self._options = options or LaunchOptions()
        self._id, self._job_id = uuid.uuid4(), slurm_variables.new_job_id()
        nodes = nodes or [node for node, host in enumerate(hosts) for _ in range(host.ranks)]
        local_ranks = [itertools.count() for _ in hosts]
        # The node and the local rank of each rank.
        self.placements = [(node, next(local_ranks[node])) for node in nodes]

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
            "ROLE_NAME": self._options.role,
            "MASTER_ADDR": labels.address_of(0, len(self._hosts)),
            "MASTER_PORT": self._port,
            "TORCHELASTIC_RUN_ID": self._options.run_id or self._id,
            "TORCHELASTIC_ERROR_FILE": os.devnull,
            ERROR_HANDLING_VARIABLE: os.environ.get(ERROR_HANDLING_VARIABLE, 1),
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
        hosts, host = self._hosts, self._hosts[node]
        nodes = [node for node, _ in self.placements]
        values: dict[str, object] = {
            **slurm_variables.of_job(hosts, [one.ranks for one in hosts], self._job_id, "python"),
            **slurm_variables.of_node(host, host.ranks),
            **slurm_variables.of_task(hosts, nodes, rank, 0, range(host.devices)),
            "PATH": os.pathsep.join([str(Path(__file__).with_name("bin")), *os.get_exec_path()]),
        }
        if self._options.has_asked_per_node and len({one.ranks for one in hosts}) == 1:
            values["SLURM_NTASKS_PER_NODE"] = hosts[0].ranks
        return values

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
