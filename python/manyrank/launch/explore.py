"""`--explore`: one serial run for each seed, up to the first that fails."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence

from manyrank import _core
from manyrank.launch.settings import Settings
from manyrank.variable_names import SEED_VARIABLE


def try_seeds(settings: Settings, run: Callable[[], _core.Report]) -> tuple[_core.Report, int]:
    """Calls `run` for each seed that the settings ask for, and at least once.

    The seed is in the settings and in MANYRANK_SEED by then. Returns the report and the seed of the
    first run that fails, or else of the last. The report has the warnings of all runs.
    """

    def run_with(seed: int) -> _core.Report:
        settings.controls.seed, os.environ[SEED_VARIABLE] = seed, str(seed)
        return run()

    return _core.explore_seeds(settings.controls.seed, min(settings.explore, sys.maxsize), run_with)


def explore(
    settings: Settings,
    run: Callable[[], _core.Report],
    options: Sequence[str],
    program: Sequence[str],
) -> _core.Report:
    """try_seeds() for `manyrank run`. `options` and `program` are the words that follow `run`."""

    def announce_and_run() -> _core.Report:
        print(f"manyrank: trying seed {settings.controls.seed}", file=sys.stderr, flush=True)
        return run()

    first = settings.controls.seed
    report, seed = try_seeds(settings, announce_and_run)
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
