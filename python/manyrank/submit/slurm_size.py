"""The nodes, tasks and GPUs that follow from sbatch's options.

Where the options leave Slurm a choice, tasks and GPUs are spread evenly, as on nodes that are just
large enough.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from manyrank.cluster.wording import counted
from manyrank.submit.grammar import Given, OptionError
from manyrank.submit.slurm_options import gpu_count, node_range
from manyrank.submit.submission import NO_GPUS, Size, spread


@dataclass(frozen=True)
class Request:
    """Each field is 0 if its option is absent."""

    nodes: int = 0
    most_nodes: int = 0
    ntasks: int = 0
    ntasks_per_node: int = 0
    ntasks_per_gpu: int = 0
    gpus: int = 0
    gpus_per_node: int = 0
    gres: int = 0
    gpus_per_task: int = 0


@dataclass(frozen=True)
class Layout:
    request: Request  # after --nodes and --devices
    devices: list[int]  # by node
    tasks: list[int]  # by node; empty if the options do not say

    @property
    def is_open(self) -> bool:
        """Whether Slurm may place the tasks or GPUs otherwise."""
        request = self.request
        is_gpus_open = request.gpus and not (request.gres or request.gpus_per_node)
        is_tasks_open = sum(self.tasks) > len(self.tasks) and not (
            request.ntasks_per_node
            or request.ntasks_per_gpu
            or (request.gpus_per_task and (request.gres or request.gpus_per_node))
        )
        return len(self.devices) > 1 and bool(is_tasks_open or is_gpus_open)


def layout_for(options: Mapping[str, Given], named_nodes: int, size: Size) -> Layout:
    """Raises OptionError."""
    request = _read(options)
    request = dataclasses.replace(request, nodes=request.nodes or named_nodes)
    own = _Deriver(request, options).layout()
    per_node = request.gres or request.gpus_per_node
    is_node_count_open = not (request.nodes or (request.gpus and per_node)) and not (
        request.ntasks and request.ntasks_per_node
    )
    if is_node_count_open and (size.nodes or size.devices):
        # The file gives totals, which are spread if they can be.
        total = 0 if per_node or request.ntasks_per_node else sum(own.devices)
        nodes = size.nodes or max(math.ceil(total / (size.devices or 1)), 1)
        with contextlib.suppress(OptionError):
            spread_out = dataclasses.replace(request, nodes=nodes, most_nodes=nodes)
            own, request = _Deriver(spread_out, options).layout(), spread_out
    nodes, devices = size.nodes or len(own.devices), size.devices or max(own.devices)
    if devices == 0:
        raise OptionError(NO_GPUS)
    if max(own.devices) == 0 and nodes == len(own.devices):
        return Layout(dataclasses.replace(request, gres=devices), [devices] * nodes, own.tasks)
    if (nodes, devices) == (len(own.devices), max(own.devices)):
        return own
    return _resized(own, nodes, devices)


def _read(options: Mapping[str, Given]) -> Request:
    def count(name: str) -> int:
        return options[name].count() if name in options else 0

    def gpus(name: str) -> int:
        return gpu_count(options.get(name)) or 0

    nodes, most_nodes = node_range(options["nodes"]) if "nodes" in options else (0, 0)
    return Request(
        nodes=nodes,
        most_nodes=most_nodes,
        ntasks=count("ntasks"),
        ntasks_per_node=count("ntasks-per-node"),
        ntasks_per_gpu=count("ntasks-per-gpu"),
        gpus=gpus("gpus"),
        gpus_per_node=gpus("gpus-per-node"),
        gres=gpus("gres"),
        gpus_per_task=gpus("gpus-per-task") or gpus("tres-per-task"),
    )


def _resized(old: Layout, nodes: int, devices: int) -> Layout:
    """A task for each GPU stays a task for each GPU. Other tasks keep their number on a node."""
    asked, had_tasks, had_devices = old.request, max(old.tasks, default=0), max(old.devices)
    tasks = had_tasks
    if had_tasks > 1 and had_devices and had_tasks % had_devices == 0:
        tasks = had_tasks // had_devices * devices
    elif had_tasks <= had_devices:
        tasks = min(had_tasks, devices)
    values = {
        "ntasks": tasks * nodes,
        "ntasks_per_node": tasks,
        "gpus": devices * nodes,
        "gpus_per_node": devices,
        "gpus_per_task": devices // max(tasks, 1),
    }
    kept = {name: value for name, value in values.items() if getattr(asked, name)}
    request = dataclasses.replace(asked, nodes=nodes, most_nodes=nodes, gres=devices, **kept)
    return Layout(request, [devices] * nodes, [tasks] * nodes * bool(tasks))


class _Deriver:
    """Finds what a request implies, and refuses one that contradicts itself."""

    def __init__(self, request: Request, options: Mapping[str, Given]) -> None:
        self._asked, self._options = request, options

    def layout(self) -> Layout:
        asked = self._asked
        self._require(
            not (asked.gres and asked.gpus_per_node) or asked.gres == asked.gpus_per_node,
            "gres gpus-per-node",
            "they give a node different numbers of GPUs",
        )
        self._require(
            not (asked.ntasks_per_gpu and asked.gpus_per_task),
            "ntasks-per-gpu gpus-per-task",
            "only one may be given",
        )
        tasks, per_node = self._task_counts()
        nodes = self._nodes(tasks, per_node)
        tasks = tasks or nodes * per_node
        self._require(
            not per_node or tasks <= nodes * per_node,
            "nodes ntasks ntasks-per-node gpus gpus-per-node gres gpus-per-task ntasks-per-gpu",
            f"{tasks} tasks do not fit on {counted(nodes, 'node')} with {per_node} on each",
        )
        by_node = spread(tasks, nodes) if tasks else []
        return Layout(asked, self._devices(nodes, by_node), by_node)

    def _task_counts(self) -> tuple[int, int]:
        """In all, and on each node."""
        asked = self._asked
        counts = []
        for gpus, tasks, names in (
            (asked.gpus, asked.ntasks, "gpus ntasks"),
            (
                asked.gres or asked.gpus_per_node,
                asked.ntasks_per_node,
                "gres gpus-per-node ntasks-per-node",
            ),
        ):
            implied: float = gpus * asked.ntasks_per_gpu
            if asked.gpus_per_task:
                implied = gpus / asked.gpus_per_task
            self._require(
                implied == int(implied) and (not (implied and tasks) or implied == tasks),
                f"{names} gpus-per-task ntasks-per-gpu",
                f"{counted(gpus, 'GPU')} would make {implied:g} tasks",
            )
            counts.append(tasks or int(implied))
        return counts[0], counts[1]

    def _nodes(self, tasks: int, tasks_per_node: int) -> int:
        asked, per_node = self._asked, self._asked.gres or self._asked.gpus_per_node
        if asked.gpus and per_node:
            nodes = asked.gpus / per_node
            self._require(
                nodes == int(nodes) and asked.nodes <= nodes <= (asked.most_nodes or nodes),
                "nodes gpus gres gpus-per-node",
                f"{counted(asked.gpus, 'GPU')} with {per_node} on each node make {nodes:g} nodes",
            )
            self._require(
                not tasks or tasks >= nodes,
                "ntasks gpus gres gpus-per-node",
                f"each of {nodes:g} nodes needs a task",
            )
            return int(nodes)
        needed = math.ceil(tasks / tasks_per_node) if tasks_per_node else 1
        nodes = min(max(asked.nodes, needed, 1), asked.most_nodes or math.inf)
        # Slurm gives up the nodes that would have no task.
        return int(min(nodes, tasks or nodes))

    def _devices(self, nodes: int, tasks: list[int]) -> list[int]:
        asked = self._asked
        if per_node := asked.gres or asked.gpus_per_node:
            return [per_node] * nodes
        if asked.gpus_per_task:
            return [count * asked.gpus_per_task for count in tasks or [1] * nodes]
        if asked.gpus:
            self._require(asked.gpus >= nodes, "nodes gpus", "each node needs a GPU")
            return spread(asked.gpus, nodes)
        if asked.ntasks_per_gpu and tasks:
            return [math.ceil(count / asked.ntasks_per_gpu) for count in tasks]
        return [0] * nodes

    def _require(self, holds: object, names: str, why: str) -> None:
        if not holds:
            given = [self._options[name] for name in names.split() if name in self._options]
            raise OptionError(
                f"{' and '.join(map(str, given))} contradict each other: {why}",
                *(option.line for option in given),
            )
