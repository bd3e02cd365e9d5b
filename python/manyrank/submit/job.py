"""Jobs whose processes have the cluster's commands: those of `manyrank submit` and `exec`."""

import dataclasses
import os
import socket
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from manyrank import _core
from manyrank.cluster import arrivals
from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import Allocation, JobFolder
from manyrank.cluster.mistakes import FailedStep
from manyrank.cluster.variables import forget_launchers
from manyrank.launch.command import CommandJob
from manyrank.launch.settings import Settings
from manyrank.submit import nodes, programs
from manyrank.submit.submission import Submission

# Those of a scheduler or launcher that manyrank itself runs under.
OUTER_VARIABLES = ("SLURM", "SGE_", "PE_HOSTFILE", "OMPI_COMM_", "PMIX_", "PMI_", "PET_")


class JobWithCommands(CommandJob):
    def __init__(
        self, settings: Settings, words: Sequence[str], scratch: Path, allocation: Allocation
    ) -> None:
        super().__init__(settings, words)
        self._folder, self._allocation = JobFolder(scratch), allocation

    def conclude(self, report: _core.Report) -> None:
        unused: dict[str, dict[str, None]] = {}
        for launcher, spellings in self._folder.notes("unused"):
            unused.setdefault(launcher, {}).update(dict.fromkeys(spellings))
        notices = [
            f"these options of {key} mean nothing here: {', '.join(one)}"
            for key, one in unused.items()
        ]
        has_errors = report.exit_status != 0 or report.interrupted
        for step in (FailedStep(**note) for note in self._folder.notes("failures")):
            if has_errors and not step.has_ended_tasks:  # the finding is the better account
                notices.append(step.message.partition("\n")[0])
            else:
                report.add_failed_step(os.fsencode(step.message), os.fsencode(step.file), step.line)
        for notice in (*notices, *self._folder.notes("notices")):
            report.add_notice(os.fsencode(notice))
        super().conclude(report)


class ExecJob(JobWithCommands):
    """One machine, whose own commands stay, except that mpirun gets its options adapted."""

    def __init__(self, settings: Settings, words: Sequence[str], scratch: Path) -> None:
        host = Host(socket.gethostname(), settings.ranks, settings.ranks)
        super().__init__(settings, words, scratch, Allocation("none", [host]))
        self._commands = list(filter(nodes.real_command, programs.MPI_LAUNCHERS))
        if not any("pytest" in word for word in words):  # a suite may ask what is installed
            self._commands += [one for one in programs.CONTAINERS if not nodes.real_command(one)]

    def start(self) -> None:
        self._folder.publish(self._allocation)
        nodes.install_commands(self._folder, self._commands)
        super().start()


class SubmittedJob(JobWithCommands):
    def __init__(
        self, settings: Settings, submission: Submission, path: Path, scratch: Path
    ) -> None:
        words = nodes.own_command("script" if len(submission.tasks) == 1 else "pods")
        super().__init__(settings, words, scratch, submission.allocation)
        self._submission, self._stop = submission, threading.Event()
        self.name = path.name
        self.separates_worlds = submission.allocation.scheduler != "kubernetes"

    def start(self) -> None:
        forget_launchers()
        for name in [name for name in os.environ if name.startswith(OUTER_VARIABLES)]:
            del os.environ[name]
        if not self.settings.controls.on_gpu:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it is about this machine's real GPUs
        # So that the job finds this Python even if its environment has not been activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        self._folder.publish(self._allocation)
        self._folder.add("tasks", [dataclasses.asdict(task) for task in self._submission.tasks])
        for notice in self._submission.notices:
            self._folder.notice(notice)
        own = set(filter(nodes.real_command, programs.PACKAGE_MANAGERS))
        nodes.install_commands(self._folder, programs.COMMANDS.keys() - own)
        nodes.prepare(self._folder, self.settings.controls.on_gpu)
        super().start()
        threading.Thread(
            target=arrivals.watch, args=(self._folder, self._stop), daemon=True
        ).start()

    def conclude(self, report: _core.Report) -> None:
        self._stop.set()
        super().conclude(report)
