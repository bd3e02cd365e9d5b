"""The largest job that is run."""

from manyrank import _core
from manyrank.cluster.wording import counted
from manyrank.launch.settings import most_ranks
from manyrank.submit.grammar import OptionError

MOST_TASKS = 1024


def check_size(nodes: int, devices: int) -> None:
    most = most_ranks({})
    if nodes * devices > most or devices > _core.MAX_DEVICES_PER_NODE:
        raise OptionError(
            f"the job has {counted(nodes, 'node')} of {counted(devices, 'GPU')}, but manyrank runs"
            f" at most {most} GPUs, and {_core.MAX_DEVICES_PER_NODE} on a node: give --nodes"
            " and --devices"
        )


def check_tasks(count: int) -> int:
    if count > MOST_TASKS:
        raise ValueError(f"manyrank starts at most {MOST_TASKS} tasks at once, not {count}")
    return count
