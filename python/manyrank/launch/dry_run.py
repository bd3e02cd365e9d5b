"""`--dry-run`: chooses the ranks that run, and starts again if they need others."""

import sys
from collections.abc import Callable

from manyrank import _core
from manyrank.cluster import running_ranks
from manyrank.launch.settings import Settings, UsageError, usage_errors

# Up to so many ranks, all run. Forked ranks share most of their memory, and others do not.
MOST_FORKED_RANKS = 128
MOST_SEPARATE_RANKS = 32
MOST_RESTARTS = 2


def with_chosen_ranks(
    run: Callable[[], _core.Report], settings: Settings, given: str | None, most: int
) -> Callable[[], _core.Report]:
    """Checks `given`, the text of --run-ranks, and returns what to call in place of `run`."""
    controls, ranks = settings.controls, settings.ranks
    if given is not None and not controls.dry_run:
        raise UsageError("--run-ranks is for a dry run: add --dry-run")
    if not controls.dry_run or (given is None and ranks <= most):
        return run
    with usage_errors():
        first = (
            running_ranks.first_choice(ranks)
            if given is None
            else running_ranks.parse(given, ranks)
        )
    if len(first) == ranks:
        return run
    if controls.serial or settings.threads:
        raise UsageError("--serial, --explore and --threads need all ranks: add --run-ranks all")

    def run_with(running: list[int], restarts: int) -> _core.Report:
        _say(f"starting {_core.name_ranks(running)} of {ranks}")
        controls.running_ranks, controls.may_add_ranks = running, restarts > 0
        report = run()
        if not (restarts and report.missed_ranks):
            return report
        rank, peer, _ = report.missed_ranks[0]
        _say(f"rank {rank} needs rank {peer}, which did not run, so the job starts again")
        return run_with(
            running_ranks.next_choice(ranks, running, report.missed_ranks), restarts - 1
        )

    return lambda: run_with(first, MOST_RESTARTS if given is None else 0)


def _say(text: str) -> None:
    print(f"manyrank: dry run: {text}", file=sys.stderr, flush=True)
