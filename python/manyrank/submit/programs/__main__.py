"""Runs the stand-in that the first argument names."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from manyrank import _core
from manyrank.cluster.job_folder import JobFolder
from manyrank.cluster.mistakes import CALLER_VARIABLE, Site
from manyrank.launch.settings import UsageError
from manyrank.submit.programs import COMMANDS, OWN_PROGRAMS
from manyrank.submit.programs.call import Call

# A script may go on without an answer from the commands of these modules.
QUESTIONS = ("addresses", "queries")


def main(name: str, words: Sequence[str]) -> int:
    if not (folder := JobFolder.of_this_job()):
        sys.exit(f"manyrank: this {name} works only inside its job")
    if CALLER_VARIABLE in os.environ:
        # After `srun ... &`, the script knows only the shell that runs the function srun.
        _core.signal_when_orphaned(signal.SIGTERM)
    call = Call(name, words, folder, _caller(folder))
    module, _, function = (COMMANDS | OWN_PROGRAMS)[name].partition(".")
    try:
        return int(
            getattr(importlib.import_module(f"manyrank.submit.programs.{module}"), function)(call)
        )
    except (ValueError, UsageError, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        if module not in QUESTIONS:
            call.step.fail(str(error))
        return 1


def _caller(folder: JobFolder) -> Site:
    line, _, file = os.environ.pop(CALLER_VARIABLE, "").partition(":")
    if not line.isdecimal() or not os.path.isfile(file):
        return Site()
    is_copy = file.startswith(f"{folder.path}/")
    return Site(os.environ["MANYRANK_JOB_FILE"] if is_copy else os.path.abspath(file), int(line))


sys.exit(main(sys.argv[1], sys.argv[2:]))
