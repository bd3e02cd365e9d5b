"""Runs one caller's jobs, one after another, until that caller is gone."""

import json
import os
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from manyrank.forkserver.function_job import FunctionJob
from manyrank.forkserver.messages import Answer, Request
from manyrank.launch import supervisor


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
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.folder)
    sys.path[:] = request.path
    job = FunctionJob(request, caller, terminal)
    report = job.run()
    trouble = report.write(os.fsencode(job.settings.report or ""), job.settings.controls)
    return Answer(json.loads(report.to_json()), job.outcomes, os.fsdecode(trouble))


def main(fd: int, caller: int) -> None:
    os.set_inheritable(fd, False)
    supervisor.raise_file_limit()
    supervisor.be_host(lambda: serve(Connection(fd)), caller)
