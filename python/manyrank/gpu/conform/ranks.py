"""The worker of one world on one GPU. It forks the ranks, and joins their outputs case by case."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from manyrank.gpu import processes, real_nccl
from manyrank.gpu.batch import Json, Reporter
from manyrank.gpu.conform import cases
from manyrank.gpu.conform.cases import Case
from manyrank.gpu.conform.libraries import Cuda, Nccl
from manyrank.gpu.conform.worker import Worker, set_variables

LARGEST_RAW_OUTPUT = 4096


def main() -> None:
    reporter = Reporter()
    context, pipes, children = multiprocessing.get_context("fork"), [], []
    for rank in range(reporter.request["ranks"]):
        reader, writer = context.Pipe(duplex=False)
        arguments = rank, reporter.request, writer, os.getpid()
        children.append(context.Process(target=_be_rank, args=arguments, daemon=True))
        children[-1].start()
        writer.close()
        pipes.append(reader)
    try:
        for name in reporter.begin(*_next_from_each(pipes)[0]):
            _report(reporter, name, _next_from_each(pipes))
    except EOFError as gone:
        child = children[gone.args[0]]
        child.join(1)  # for its traceback
        sys.exit(f"rank {gone.args[0]} ended with status {child.exitcode}")
    for child in children:
        child.join()


def _next_from_each(pipes: Sequence[Connection]) -> list[Any]:
    """The next answer of each rank.

    A rank that has answered is no longer watched, so its crash in the next case does not fail this
    one.
    """
    answers: dict[int, Any] = {}
    while silent := [pipe for rank, pipe in enumerate(pipes) if rank not in answers]:
        rank = pipes.index(wait(silent)[0])
        try:
            answers[rank] = pipes[rank].recv()
        except EOFError:
            raise EOFError(rank) from None
    return [answers[rank] for rank in range(len(pipes))]


def _report(reporter: Reporter, name: str, answers: list[Any]) -> None:
    if refusals := [answer for answer in answers if isinstance(answer, str)]:
        # If only some ranks refused it, the ranks no longer agree on the order of calls.
        reporter.failure(name, refusals[0], is_last=len(refusals) < len(answers))
    else:
        digests, outputs = zip(*answers, strict=True)
        reporter.result(name, cases.combined(digests), None if None in outputs else outputs)


def _be_rank(rank: int, request: Json, pipe: Connection, parent: int) -> None:
    processes.die_with(parent)
    log = Path(f"nccl-{rank}.log").absolute()
    set_variables(log)
    os.environ.update(real_nccl.sharing_variables(request["recipe"], rank))
    worker = Worker(Cuda(request["cuda"]), Nccl(request["nccl"]), rank, request["ranks"], rank)
    worker.join(Path("unique-id"))
    names = request["items"] or list(map(str, worker.possible_cases()))
    pipe.send((names, worker.about() | {"ring": next(iter(real_nccl.rings_in(log)), None)}))
    chosen = list(map(Case.named, names))
    for case, output in zip(chosen, worker.outputs(chosen), strict=True):
        if isinstance(output, bytes):
            raw = output.hex() if len(output) <= LARGEST_RAW_OUTPUT else None
            pipe.send((cases.digest_of(case.comparable(output)), raw))
        else:
            pipe.send(str(output))
    worker.leave()


if __name__ == "__main__":
    main()
