"""`--explore`: one serial run for each seed, up to the first that fails."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence

from manyrank import _core
from manyrank.settings import SEED_VARIABLE, Settings


def explore(
    settings: Settings,
    seeds: int,
    run: Callable[[], _core.Report],
    options: Sequence[str],
    program: Sequence[str],
) -> _core.Report:
    """`options` and `program` are the words of the command line, after `manyrank run`."""
    first = settings.controls.seed
    for seed in range(first, first + seeds):
        print(f"manyrank: trying seed {seed}", file=sys.stderr, flush=True)
        settings.controls.seed, os.environ[SEED_VARIABLE] = seed, str(seed)
        report = run()
        if report.exit_status != 0:
            words = [
                "manyrank",
                "run",
                "--serial",
                "--seed",
                str(seed),
                *_without_order(options),
                *program,
            ]
            report.add_notice(os.fsencode(f"seed {seed} fails. To replay it: {shlex.join(words)}"))
            return report
    report.add_notice(f"seeds {first} to {first + seeds - 1} all pass")
    return report


def _without_order(options: Sequence[str]) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word in ("--explore", "--seed"):
            next(words, None)
        elif word != "--serial" and not word.startswith(("--explore=", "--seed=")):
            kept.append(word)
    return kept
