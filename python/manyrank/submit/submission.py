"""What a job file asks for, whatever its scheduler."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import Allocation
from manyrank.cluster.slurm_lists import compress
from manyrank.cluster.wording import counted
from manyrank.submit.limits import check_size

NO_GPUS = "the job asks for no GPUs that manyrank can count: give --devices N for each node"


@dataclass(frozen=True)
class Size:
    """From the command line, where it replaces the file's."""

    nodes: int | None = None
    devices: int | None = None


@dataclass(frozen=True)
class Task:
    """One process for a launcher to start."""

    node: int
    words: Sequence[str]
    variables: dict[str, str | None] = field(default_factory=dict)  # None removes one
    folder: str | None = None
    label: str = ""  # goes before each line of its output
    files: tuple[str, str] = ("", "")  # for its standard output and error, in place of the step's
    appends: bool = False  # to those files
    input: str = os.devnull  # a file, or "-" for the step's own input


@dataclass
class Submission:
    allocation: Allocation
    # A batch script is one task. A manifest has one for each pod that runs a command.
    tasks: list[Task]
    notices: list[str]

    def __str__(self) -> str:
        hosts = self.allocation.hosts
        devices = [count for count, _ in itertools.groupby(host.devices for host in hosts)]
        text = f"{counted(len(hosts), 'node')} ({compress([host.name for host in hosts])}) with "
        text += " or ".join([*map(str, devices[:-1]), counted(devices[-1], "GPU")])
        text += " each" * (len(hosts) > 1)
        tasks = counted(sum(host.ranks for host in hosts), "task")
        return text + f", for {tasks}" * self.allocation.has_asked_for_tasks


def spread(total: int, nodes: int) -> list[int]:
    """As evenly as can be, with the larger shares first."""
    each, rest = divmod(total, nodes)
    return [each + (node < rest) for node in range(nodes)]


def numbered_hosts(devices: Sequence[int], tasks: Sequence[int]) -> list[Host]:
    check_size(len(devices), max(devices))
    width = len(str(len(devices)))
    sizes = enumerate(zip(devices, tasks, strict=True), 1)
    return [Host(f"node{number:0{width}}", *size) for number, size in sizes]
