"""What a job file asks for, whatever its scheduler."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from manyrank import _core
from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import Allocation
from manyrank.cluster.mistakes import counted
from manyrank.cluster.slurm_lists import compress
from manyrank.launch.settings import MAX_RANKS
from manyrank.submit.grammar import Given, OptionError

MOST_TASKS = 1024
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
    reads_input: bool = False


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


def check_size(nodes: int, devices: int) -> None:
    if nodes * devices > MAX_RANKS or devices > _core.MAX_DEVICES_PER_NODE:
        raise OptionError(
            f"the job has {counted(nodes, 'node')} of {counted(devices, 'GPU')}, but manyrank runs"
            f" at most {MAX_RANKS} GPUs, and {_core.MAX_DEVICES_PER_NODE} on a node: give --nodes"
            " and --devices"
        )


def numbered_hosts(devices: Sequence[int], tasks: Sequence[int]) -> list[Host]:
    check_size(len(devices), max(devices))
    width = len(str(len(devices)))
    sizes = enumerate(zip(devices, tasks, strict=True), 1)
    return [Host(f"node{number:0{width}}", *size) for number, size in sizes]


def without_effect(options: Sequence[Given]) -> list[str]:
    """A notice that lists them, if there are any."""
    spellings = list(dict.fromkeys(option.spelling for option in options))
    return [f"these options mean nothing here: {', '.join(spellings)}"] if spellings else []


def check_tasks(count: int) -> int:
    if count > MOST_TASKS:
        raise ValueError(f"manyrank starts at most {MOST_TASKS} tasks at once, not {count}")
    return count
