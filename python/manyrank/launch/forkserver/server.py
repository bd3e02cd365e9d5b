"""Runs one caller's jobs, one after another, until that caller is gone."""

import json
import os
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from manyrank import _core
from manyrank.launch import supervisor
from manyrank.launch.explore import try_seeds
from manyrank.launch.forkserver.function_job import FunctionJob
from manyrank.launch.forkserver.messages import Answer, Outcome, Request
from manyrank.launch.settings import make_settings


def serve(caller: Connection) -> int:
    while True:
        try:
            request = caller.recv()
            terminal = recv_handle(caller), recv_handle(caller)
        except EOFError:
            return 0
        try:
            answer = _answer(request, caller, terminal)
        except Exception:
            caller.send(Answer(trouble=traceback.format_exc()))
            return 1
        for fd in terminal:
            os.close(fd)
        caller.send(answer)


def _answer(request: Request, caller: Connection, terminal: tuple[int, int]) -> Answer:
    os.chdir(request.folder)
    sys.path[:] = request.path
    _replace_environment(request.environment)
    settings = make_settings(request.ranks, **request.options)
    outcomes: list[Outcome] = []

    def run_once() -> _core.Report:
        job = FunctionJob(settings, request, caller, terminal)
        report = job.run()
        outcomes[:] = job.outcomes
        _replace_environment(request.environment)  # the next seed starts from the same state
        return report

    report, seed = try_seeds(settings, run_once)
    trouble = os.fsdecode(report.write(settings.core))
    return Answer(json.loads(report.to_json()), outcomes, trouble, seed)


def _replace_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def main(fd: int, caller: int) -> None:
    os.set_inheritable(fd, False)
    supervisor.raise_file_limit()
    supervisor.be_host(lambda: serve(Connection(fd)), caller)
