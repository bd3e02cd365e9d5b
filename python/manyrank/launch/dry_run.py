"""`--dry-run`: chooses the ranks that run, and starts again if they need others."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from manyrank import _core
from manyrank.cluster import running_ranks
from manyrank.launch.job import Job
from manyrank.launch.progress import say
from manyrank.launch.ram_limit import RamLimit, TooMuchRamError
from manyrank.launch.settings import MAX_RANKS, Settings, UsageError, is_dry_run, usage_errors
from manyrank.variable_names import STEPS_VARIABLE

# Up to so many ranks, all run. Forked ranks share most of their memory, and others do not.
MOST_FORKED_RANKS = 128
MOST_SEPARATE_RANKS = 32
# They give way to fewer if they take more than this, or than three quarters of the machine's RAM.
MOST_RAM = 14 << 30
MOST_RESTARTS = 4


@dataclass(frozen=True)
class Request:
    """The options that only a dry run takes, and that C++ does not read."""

    run_ranks: str | None
    steps: int | None

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "Request":
        request = cls(options.pop("run_ranks"), options.pop("steps"))
        if request != cls(None, None) and not is_dry_run(options):
            raise UsageError("--run-ranks and --steps are for a dry run: add --dry-run")
        if request.steps and options.get("threads"):
            raise UsageError("--steps ends a rank's process, so it does not go with --threads")
        return request


class Starter:
    """Starts a job as often as it takes to find ranks that fit in RAM and need no others."""

    def __init__(self, make_job: Callable[[], Job], settings: Settings) -> None:
        self._make_job, self._controls, self._ranks = make_job, settings.controls, settings.ranks
        self._starts = 0
        self._missed: list[running_ranks.Missed] = []

    def run_all_or(self, fewer: list[int]) -> _core.Report:
        try:
            return self.run_once(RamLimit(min(MOST_RAM, psutil.virtual_memory().total * 3 // 4)))
        except TooMuchRamError as error:
            say(f"{self._ranks} ranks take {error}, so the job starts again with fewer")
        return self.run_some(fewer, MOST_RESTARTS)

    def run_some(self, running: list[int], restarts: int) -> _core.Report:
        say(f"starting {_core.name_ranks(running)} of {self._ranks}")
        self._controls.running_ranks, self._controls.may_add_ranks = running, restarts > 0
        report = self.run_once()
        if restarts and report.missed_ranks and _first_error(report) == "nothing-checked":
            self._missed += report.missed_ranks
            rank, peer, _ = min(report.missed_ranks)
            say(f"rank {rank} needs rank {peer}, which did not run, so the job starts again")
            more = running_ranks.next_choice(self._ranks, running, self._missed)
            is_last = running_ranks.lacks_peers(more, self._missed)  # no more ranks fit
            return self.run_some(more, 0 if is_last else restarts - 1)
        if self._starts > 1:
            report.add_notice(
                "dry run: the job was started again, over the files of its first start."
                f" --run-ranks {','.join(map(str, running))} starts it once"
            )
        return report

    def run_once(self, ram_limit: RamLimit | None = None) -> _core.Report:
        self._starts += 1
        return self._make_job().run(ram_limit)


def _first_error(report: _core.Report) -> str | None:
    findings = json.loads(report.to_json())["findings"]
    return next((one["kind"] for one in findings if one["severity"] == "error"), None)


def prepare(
    make_job: Callable[[], Job], settings: Settings, request: Request, most: int
) -> Callable[[], _core.Report]:
    """Returns what runs the job, dry or not. By default, up to `most` ranks all run."""
    ranks, given, starter = settings.ranks, request.run_ranks, Starter(make_job, settings)
    os.environ.pop(STEPS_VARIABLE, None)
    if request.steps:
        os.environ[STEPS_VARIABLE] = str(request.steps)
    needs_all = settings.controls.serial or settings.threads
    tries_all = given is None and ranks <= most
    if not settings.controls.dry_run or (tries_all and needs_all):
        return starter.run_once
    with usage_errors():
        first = (
            running_ranks.first_choice(ranks)
            if given is None
            else running_ranks.parse(given, ranks)
        )
    if len(first) > MAX_RANKS:
        raise UsageError(f"at most {MAX_RANKS} ranks can run, not {len(first)}")
    if len(first) == ranks:
        return starter.run_once
    if needs_all:
        raise UsageError("--serial, --explore and --threads need all ranks: add --run-ranks all")
    if tries_all:
        return partial(starter.run_all_or, first)
    return partial(starter.run_some, first, MOST_RESTARTS if given is None else 0)
