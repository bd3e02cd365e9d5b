"""`--explore`: one serial run for each seed, up to the first that fails."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence

from manyrank import _core
from manyrank.launch.settings import SEED_VARIABLE, Settings


def try_seeds(
    first: int, count: int, run: Callable[[int], _core.Report]
) -> tuple[_core.Report, int]:
    """The report and seed of the first run that fails, or of the last, with all runs' warnings."""
    report, seed = run(first), first
    while report.exit_status == 0 and seed + 1 < first + count:
        earlier, report = report, run(seed + 1)
        report.keep_warnings_of(earlier, seed)
        seed += 1
    return report, seed


def explore(
    settings: Settings,
    seeds: int,
    run: Callable[[], _core.Report],
    options: Sequence[str],
    program: Sequence[str],
) -> _core.Report:
    """`options` and `program` are the words of the command line, after `manyrank run`."""

    def run_with(seed: int) -> _core.Report:
        print(f"manyrank: trying seed {seed}", file=sys.stderr, flush=True)
        settings.controls.seed, os.environ[SEED_VARIABLE] = seed, str(seed)
        return run()

    first = settings.controls.seed
    report, seed = try_seeds(first, seeds, run_with)
    if report.exit_status == 0:
        report.add_notice(f"seeds {first} to {seed} all pass")
    else:
        words = ["--serial", "--seed", str(seed), *_without_order(options), *program]
        command = shlex.join(["manyrank", "run", *words])
        report.add_notice(os.fsencode(f"seed {seed} fails. To replay it: {command}"))
    return report


def _without_order(options: Sequence[str]) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word in ("--explore", "--seed"):
            next(words, None)
        elif word != "--serial" and not word.startswith(("--explore=", "--seed=")):
            kept.append(word)
    return kept
