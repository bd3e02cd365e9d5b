"""Mistakes of a launch, which a launcher or a rank sees before the ranks have met."""

import contextlib
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from manyrank import _core
from manyrank.cluster.job_folder import JobFolder, submitted_job
from manyrank.cluster.wording import counted
from manyrank.job_address import published_job

TASK_VARIABLE = "MANYRANK_TASK"
# The last line of a shell script that has called one of the cluster's commands, as LINE:FILE.
CALLER_VARIABLE = "MANYRANK_CALLER"


class Site(NamedTuple):
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f" at {os.path.basename(self.file)}:{self.line}" if self.line else ""


@dataclass(frozen=True)
class OwnTask:
    """The task that this process is, or descends from."""

    launcher: str  # such as srun
    site: Site
    step: int
    rank: int
    tasks_by_node: Sequence[int]  # for all nodes of the job

    @classmethod
    def of_this_process(cls) -> "OwnTask | None":
        if TASK_VARIABLE not in os.environ:
            return None
        launcher, site, *rest = json.loads(os.environ[TASK_VARIABLE])
        return cls(launcher, Site(*site), *rest)

    def variables(self) -> dict[str, str]:
        return {TASK_VARIABLE: json.dumps(dataclasses.astuple(self))}

    @property
    def step_name(self) -> str:
        return f"{self.launcher}{self.site}"


@dataclass(frozen=True)
class FailedStep:
    message: str
    file: str
    line: int
    has_ended_tasks: bool


def report(what: str, advice: str, site: Site | None = None, is_warning: bool = False) -> None:
    """An error ends the job, so the caller will soon be killed. The site is by default the step's.

    Any of a launch's processes may be the first to call this, so the text must be the same in all.
    """
    task = OwnTask.of_this_process()
    file, line = site or (task.site if task else Site())
    with contextlib.suppress(RuntimeError):  # the job is gone
        _core.report_invalid_launch(
            published_job().server,
            os.fsencode(f"{what}\n  {advice}"),
            os.fsencode(file),
            line,
            is_warning,
        )


def note_failed_step(
    folder: JobFolder, launcher: str, site: Site, why: str, has_ended_tasks: bool = False
) -> None:
    """The job's host reports it, even if the script goes on."""
    step = FailedStep(f"{launcher}{site} failed: {why}", *site, has_ended_tasks)
    folder.add("failures", dataclasses.asdict(step))


def check_launcher_in_task(
    launcher: str, ranks_by_node: Mapping[int, int], own_world: str = ""
) -> None:
    """Call before `launcher` starts these ranks. It is right for one task of a step to do that.

    `own_world` is the ranks' command, if they will meet none that another launcher starts.
    """
    task, folder = OwnTask.of_this_process(), submitted_job()
    if not task or not folder or sum(ranks_by_node.values()) < 2:
        return
    topic = f"launchers-{task.step}"
    folder.add(topic, [task.rank, list(ranks_by_node.items()), own_world])
    others = {rank: rest for rank, *rest in folder.notes(topic) if rank != task.rank}
    taken = sum((Counter(dict(ranks)) for ranks, _ in others.values()), Counter[int]())
    hosts = folder.allocation().hosts
    each = f"each task of {task.step_name} runs {launcher}, which starts"
    each += f" {counted(sum(ranks_by_node.values()), 'rank')}"
    if any(taken[n] and taken[n] + count > hosts[n].devices for n, count in ranks_by_node.items()):
        report(
            f"{each} again. The step has {counted(max(task.tasks_by_node), 'task')} on a node with"
            f" {counted(max(host.devices for host in hosts), 'GPU')}",
            f"Start the ranks once: give {task.launcher} one task for each node, or leave out"
            f" {launcher}.",
        )
    elif own_world and any(world == own_world for _, world in others.values()):
        report(
            f"{each} that meet no others, so the same command runs several times over",
            f"For one run on all nodes, tell {launcher} the number of nodes and where they meet.",
            is_warning=True,
        )


def check_room_for_ranks() -> None:
    """Call when this process has found no GPU of its own. Tasks that use none may be many."""
    if not (folder := submitted_job()):
        return
    task, node = OwnTask.of_this_process(), published_job().node
    devices = folder.allocation().hosts[node].devices
    workers = os.environ.get("LOCAL_WORLD_SIZE", "")
    if task and task.tasks_by_node[node] > devices:
        what = f"{task.step_name} starts {counted(task.tasks_by_node[node], 'task')}"
    elif workers.isdecimal() and int(workers) > devices:
        what = f"the launcher starts {workers} ranks"
    else:
        return
    report(
        f"{what} on a node with {counted(devices, 'GPU')}, and each wants a GPU of its own",
        "There are more tasks than GPUs. Ask for a GPU for each, or start fewer.",
    )
