"""One start of tasks on a job's nodes, by srun, mpirun or the like."""

import dataclasses
import functools
import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence

from manyrank import _core
from manyrank.cluster import labels, mistakes
from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import JobFolder
from manyrank.cluster.mistakes import OwnTask, Site
from manyrank.cluster.slurm_lists import compress
from manyrank.cluster.wording import counted
from manyrank.job_address import published_job
from manyrank.launch import native_programs
from manyrank.submit import nodes, real_mpi
from manyrank.submit.processes import Outcome, Processes
from manyrank.submit.submission import Task


class Step:
    def __init__(self, folder: JobFolder, launcher: str, site: Site) -> None:
        self.folder, self.launcher, self.site = folder, launcher, site
        self.allocation = folder.allocation()
        self.number = folder.add("steps", launcher)
        self._aliases: dict[str, int] = {}

    def node_named(self, name: str) -> int | None:
        if name in labels.OWN_NAMES:
            return published_job().node
        names = [host.name for host in self.allocation.hosts]
        return names.index(name) if name in names else labels.node_of(name)

    def nodes_named(self, names: Sequence[str]) -> list[int]:
        """Names that are none of the job's, as in a cluster's host file, take nodes in order."""
        hosts, known = self.allocation.hosts, {name: self.node_named(name) for name in names}
        foreign = [name for name, node in known.items() if node is None]
        free = [node for node in range(len(hosts)) if node not in known.values()]
        if len(foreign) > len(free):
            raise ValueError(
                f"it names {counted(len(known), 'host')}, among them {foreign[-1]}, but"
                f" the job has {counted(len(hosts), 'node')}"
            )
        self._aliases |= zip(foreign, free, strict=False)
        if foreign:
            self.folder.notice(
                f"{self.launcher} names hosts that are not the job's, such as {foreign[0]}. The"
                " job's nodes stood in for them"
            )
        return [self._aliases[name] if (node := known[name]) is None else node for name in names]

    def hosts_of(self, placement: Sequence[int]) -> tuple[list[Host], list[int]]:
        """Of tasks on these nodes: their hosts, and each task's index among those."""
        counts = Counter(placement)
        hosts = [dataclasses.replace(self.allocation.hosts[n], ranks=counts[n]) for n in counts]
        return hosts, [list(counts).index(node) for node in placement]

    def notice_unused(self, spellings: Sequence[str]) -> None:
        if spellings:
            self.folder.add("unused", [self.launcher, list(spellings)])

    def run(self, tasks: Sequence[Task]) -> int:
        """Returns the highest of the tasks' statuses."""
        by_node = Counter(task.node for task in tasks)
        mistakes.check_launcher_in_task(self.launcher, by_node)
        counts = [by_node[node] for node in range(len(self.allocation.hosts))]
        commands = list(dict.fromkeys(word for task in tasks for word in task.words))
        os.environ.update(native_programs.variables_for(commands, published_job().on_gpu))
        if self._aliases:
            names = labels.node_names()
            for alias, node in self._aliases.items():
                names[node].append(alias)
            os.environ[labels.HOSTS_VARIABLE] = ",".join("=".join(one) for one in names)
        started: Sequence[Task] = [
            dataclasses.replace(
                task,
                variables={
                    **task.variables,
                    **OwnTask(self.launcher, self.site, self.number, rank, counts).variables(),
                },
            )
            for rank, task in enumerate(tasks)
        ]
        if native_programs.calls_mpi(commands):
            outcome = real_mpi.run(started, self.folder, self.number)
        else:
            outcome = Processes(started, functools.partial(self._environment, all(counts))).run()
        if outcome.stop_signal:
            return 128 + outcome.stop_signal
        if outcome.failures:
            self.fail(self._describe(outcome, tasks), bool(outcome.ended))
        return max((128 - one if one < 0 else one for one in outcome.failures.values()), default=0)

    def fail(self, why: str, has_ended_tasks: bool = False) -> None:
        mistakes.note_failed_step(self.folder, self.launcher, self.site, why, has_ended_tasks)

    def _environment(self, spans_job: bool, task: Task) -> dict[str, str]:
        return nodes.environment_on(
            task.node, task.variables, self.folder, self.allocation, spans_job
        )

    def _describe(self, outcome: Outcome, tasks: Sequence[Task]) -> str:
        first, status = next(iter(outcome.failures.items()))
        ranks = sorted(rank for rank, own in outcome.failures.items() if own == status)
        how = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
        names = dict.fromkeys(self.allocation.hosts[tasks[rank].node].name for rank in ranks)
        text = f"{_name_tasks(ranks)} on {compress(list(names))} {how}\n  "
        text += textwrap.shorten(shlex.join(tasks[first].words), 200, placeholder=" ...")
        if outcome.ended:
            text += f"\n  manyrank then ended {_name_tasks(outcome.ended)}."
        return text


def _name_tasks(ranks: list[int]) -> str:
    return _core.name_ranks(ranks).replace("rank", "task")
