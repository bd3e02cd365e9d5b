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
from manyrank.launch.forkserver.messages import Answer, Request
from manyrank.launch.settings import SEED_VARIABLE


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
    jobs: list[FunctionJob] = []

    def run_with(seed: int) -> _core.Report:
        os.environ.clear()
        os.environ.update(request.environment | {SEED_VARIABLE: str(seed)})
        jobs[:] = [FunctionJob(request, caller, terminal)]
        return jobs[0].run()

    os.chdir(request.folder)
    sys.path[:] = request.path
    report, seed = try_seeds(request.first_seed, request.seeds, run_with)
    (job,) = jobs
    trouble = report.write(os.fsencode(job.settings.report or ""), job.settings.controls)
    return Answer(json.loads(report.to_json()), job.outcomes, os.fsdecode(trouble), seed)


def main(fd: int, caller: int) -> None:
    os.set_inheritable(fd, False)
    supervisor.raise_file_limit()
    supervisor.be_host(lambda: serve(Connection(fd)), caller)
