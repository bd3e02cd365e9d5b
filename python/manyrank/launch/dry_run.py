"""`--dry-run`: chooses the ranks that run, and starts again if they need others."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from manyrank import _core
from manyrank.cluster import running_ranks
from manyrank.launch.job import Job
from manyrank.launch.progress import RamLimit, TooMuchRamError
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


def prepare(
    make_job: Callable[[], Job], settings: Settings, request: Request, most: int
) -> Callable[[], _core.Report]:
    """Returns what runs the job, dry or not. By default, up to `most` ranks all run."""
    controls, ranks, given = settings.controls, settings.ranks, request.run_ranks
    os.environ.pop(STEPS_VARIABLE, None)
    if request.steps:
        os.environ[STEPS_VARIABLE] = str(request.steps)

    def run() -> _core.Report:
        return make_job().run()

    needs_all = controls.serial or settings.threads
    tries_all = given is None and ranks <= most
    if not controls.dry_run or (tries_all and needs_all):
        return run
    with usage_errors():
        first = (
            running_ranks.first_choice(ranks)
            if given is None
            else running_ranks.parse(given, ranks)
        )
    if len(first) > MAX_RANKS:
        raise UsageError(f"at most {MAX_RANKS} ranks can run, not {len(first)}")
    if len(first) == ranks:
        return run
    if needs_all:
        raise UsageError("--serial, --explore and --threads need all ranks: add --run-ranks all")

    def run_with(running: list[int], restarts: int) -> _core.Report:
        _say(f"starting {_core.name_ranks(running)} of {ranks}")
        controls.running_ranks, controls.may_add_ranks = running, restarts > 0
        report = run()
        if not (restarts and report.missed_ranks):
            if running is not first or tries_all:
                chosen = ",".join(map(str, running))
                report.add_notice(
                    f"dry run: the job was started again, over the files of its first start."
                    f" --run-ranks {chosen} starts it once"
                )
            return report
        rank, peer, _ = report.missed_ranks[0]
        _say(f"rank {rank} needs rank {peer}, which did not run, so the job starts again")
        return run_with(
            running_ranks.next_choice(ranks, running, report.missed_ranks), restarts - 1
        )

    def run_all_or_some() -> _core.Report:
        if tries_all:
            try:
                return make_job().run(
                    RamLimit(min(MOST_RAM, psutil.virtual_memory().total * 3 // 4))
                )
            except TooMuchRamError as error:
                _say(f"{ranks} ranks take {error}, so the job starts again with fewer")
        return run_with(first, MOST_RESTARTS if given is None else 0)

    return run_all_or_some


def _say(text: str) -> None:
    print(f"manyrank: dry run: {text}", file=sys.stderr, flush=True)
