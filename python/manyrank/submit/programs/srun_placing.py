"""Which nodes and GPUs the tasks of an srun get."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from manyrank.cluster import hosts as host_lists
from manyrank.cluster.wording import counted
from manyrank.submit.grammar import Given
from manyrank.submit.limits import check_tasks
from manyrank.submit.programs.mpi_mapping import in_turns
from manyrank.submit.slurm_options import gpu_count, node_range
from manyrank.submit.step import Step
from manyrank.submit.submission import spread

Options = Mapping[str, Given]
# The node of a task, and its GPUs there.
Placement = tuple[int, list[int]]


def place(step: Step, own: Options, inherited: Options) -> list[Placement]:
    """Steps that run side by side get different nodes and GPUs, as far as there are any.

    `own` are the options of the command line, and `inherited` those from the job's variables.
    """
    with step.folder.locked("placing"):
        running = [note for note in step.folder.notes("placements") if psutil.pid_exists(note[0])]
        taken: list[Placement] = [one for _, placements in running for one in placements]
        nodes = _nodes_of_tasks(step, own, inherited, Counter(node for node, _ in taken))
        busy = Counter((node, gpu) for node, gpus in taken for gpu in gpus)
        placements = _placements(step, nodes, own, inherited, busy)
        step.folder.add("placements", [os.getpid(), placements])
    return placements


def _nodes_of_tasks(step: Step, own: Options, inherited: Options, load: Counter[int]) -> list[int]:
    options, hosts = {**inherited, **own}, step.allocation.hosts
    wanted, excluded = (_listed(step, options.get(name)) for name in ("nodelist", "exclude"))
    first = options["relative"].count(least=0) if "relative" in options else 0
    others = [node for node in range(first, len(hosts)) if node not in (*wanted, *excluded)]
    candidates = [*wanted, *sorted(others, key=load.__getitem__)]
    per_node = options["ntasks-per-node"].count() if "ntasks-per-node" in options else 0
    tasks = options["ntasks"].count() if "ntasks" in options else 0
    if own.keys() >= {"nodes", "ntasks-per-node"} and "ntasks" not in own:
        tasks = 0  # Slurm 22.05 would keep the job's number of tasks, but later releases do not
    count = node_range(options["nodes"])[1] if "nodes" in options else len(hosts)
    if ("nodes" in own and node_range(own["nodes"])[0] > len(candidates)) or not candidates:
        raise ValueError(
            f"it asks for {counted(count, 'node')}, but the job has {len(candidates)} to give it"
        )
    count = max(min(count, len(candidates), tasks or count), min(len(wanted), tasks or len(wanted)))
    tasks = check_tasks(tasks or count * (per_node or 1))
    nodes = sorted(candidates[:count])
    if per_node and tasks > per_node * count and "ntasks-per-node" in own:
        step.folder.notice(
            f"srun{step.site} ignores {own['ntasks-per-node']}, as Slurm does, since the step has"
            f" {counted(tasks, 'task')}: give --ntasks too"
        )
    # The nodes take turns while they have CPUs left, and then go on doing so.
    room = (
        [per_node] * count
        if tasks == per_node * count
        else [step.allocation.cpus[n] for n in nodes]
    )
    turns = in_turns([min(one, tasks) for one in room])[:tasks]
    extra = spread(tasks - len(turns), count)
    if tasks > sum(step.allocation.cpus[node] for node in nodes) and "overcommit" not in own:
        step.folder.notice(
            f"srun{step.site} starts more tasks than the job has asked CPUs for. Slurm refuses"
            " that, unless the job gets whole nodes"
        )
    counts = [turns.count(index) + more for index, more in enumerate(extra)]
    if "distribution" in options and options["distribution"].value.startswith("cyclic"):
        return [nodes[index] for index in in_turns(counts)]
    return [
        node for node, tasks_there in zip(nodes, counts, strict=True) for _ in range(tasks_there)
    ]


def _listed(step: Step, option: Given | None) -> list[int]:
    if option is None or not option.value:
        return []
    is_file = "/" in option.value
    mentions = (
        host_lists.read_file(Path(option.value)) if is_file else host_lists.read_list(option.value)
    )
    nodes = {name: step.node_named(name) for name, _ in mentions}
    if option.name == "nodelist" and (unknown := [n for n, node in nodes.items() if node is None]):
        raise ValueError(f"{unknown[0]} is no node of this job")
    return list(dict.fromkeys(node for node in nodes.values() if node is not None))


def _placements(
    step: Step,
    nodes: Sequence[int],
    own: Options,
    inherited: Options,
    busy: Counter[tuple[int, int]],
) -> list[Placement]:
    options, counts = {**inherited, **own}, Counter(nodes)
    per_task = gpu_count(options.get("gpus-per-task")) or 0
    on_each = gpu_count(own.get("gres") or own.get("gpus-per-node"))
    in_all = gpu_count(own.get("gpus"))
    binding = options["gpu-bind"].value if "gpu-bind" in options else ""
    if not binding and "ntasks-per-gpu" in options:
        binding = f"single:{options['ntasks-per-gpu'].count()}"
    elif not binding and per_task:
        binding = f"per_task:{per_task}"
    if not re.search("^$|none|single|per_task|map_gpu", binding):
        step.folder.notice(f"--gpu-bind={binding} depends on the hardware: each task saw all GPUs")
    shares: dict[int, list[int]] = {}
    for index, (node, tasks) in enumerate(counts.items()):
        host = step.allocation.hosts[node]
        count = per_task * tasks or host.devices
        if on_each is not None or in_all is not None:
            count = spread(in_all or 0, len(counts))[index] if on_each is None else on_each
        if count > host.devices:
            raise ValueError(
                f"it asks for {counted(count, 'GPU')} on {host.name} for {counted(tasks, 'task')},"
                f" but the job has {host.devices} there"
            )
        shares[node] = sorted(sorted(range(host.devices), key=lambda gpu: busy[node, gpu])[:count])
    return [
        (node, _bound(shares[node], nodes[:rank].count(node), binding))
        for rank, node in enumerate(nodes)
    ]


def _bound(gpus: list[int], local_rank: int, binding: str) -> list[int]:
    """Those of the step's GPUs on a node that one task sees."""
    found = re.search(r"(single|per_task|map_gpu):([0-9]+(?:,[0-9]+)*)", binding)
    if not found or not gpus:
        return gpus
    numbers = list(map(int, found[2].split(",")))
    if found[1] == "map_gpu":
        return [numbers[local_rank % len(numbers)]]
    each = max(numbers[0], 1)
    if found[1] == "single":
        return [gpus[local_rank // each % len(gpus)]]
    first = local_rank % math.ceil(len(gpus) / each) * each
    return gpus[first : first + each]
