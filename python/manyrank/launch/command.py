"""`manyrank exec`: a job whose ranks some other program starts."""

import os
import signal
from collections.abc import Sequence

from manyrank import _core
from manyrank.cluster.commands import is_one_launch
from manyrank.launch.job import GRACE_SECONDS, Job
from manyrank.launch.settings import Settings


class CommandJob(Job):
    def __init__(self, settings: Settings, words: Sequence[str]) -> None:
        super().__init__(settings)
        self.name = words[0]  # in the report
        self._words = list(words)
        self._failure = ""
        self.separates_worlds = not is_one_launch(words)

    def start(self) -> None:
        self.server.start()
        try:
            # Python ignores these two signals, and a child would inherit that.
            restored = (signal.SIGPIPE, signal.SIGXFSZ)
            self.children.add(
                os.posix_spawnp(self._words[0], self._words, os.environ, setsigdef=restored)
            )
        except OSError as error:
            self._failure = f"could not start: {error.strerror}"

    def child_exited(self, pid: int, status: int) -> None:
        if status > 0:
            self._failure = f"exited with status {status}"
        elif status < 0:
            self._failure = f"was killed by signal {-status}"

    def grace_after(self, report: _core.Report) -> float:
        return GRACE_SECONDS if report.exit_status == 1 else 0.0

    def conclude(self, report: _core.Report) -> None:
        if self._failure and report.exit_status == 0 and not report.interrupted:
            report.add_failure(os.fsencode(f"{self.name} {self._failure}"))
