"""`manyrank.run` and `manyrank.inject`."""

import contextlib
import linecache
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from manyrank import torch_compat
from manyrank.findings import MISFIT_NOTICE_START, FindingError, FindingWarning
from manyrank.launch.forkserver import client
from manyrank.launch.forkserver.messages import Answer, Output, Request
from manyrank.launch.forkserver.packing import pack_function
from manyrank.launch.options import OPTIONS, Backend, File, Names, variables_for_ranks
from manyrank.launch.settings import MAX_RANKS, Settings, UsageError, claim_outputs, make_settings

T = TypeVar("T")


def run(
    function: Callable[[int], T],
    ranks: int,
    *,
    nodes: int = 1,
    threads: bool = False,
    memory: str | int | None = None,
    timeout: float | None = None,
    poison: bool | None = None,
    silence: Names = (),
    warn: Names = (),
    fatal: Names = (),
    faults: Names = (),
    serial: bool = False,
    seed: int | None = None,
    explore: int = 0,
    report: File | None = None,
    trace: File | None = None,
    html: File | None = None,
    preload: Names = (),
    backend: Backend = "virtual",
    on: Literal["cpu", "gpu"] | None = None,
    like: File | Sequence[File] = (),
    dry_run: bool = False,
    memory_margin: str | int | None = None,
) -> list[T]:
    """Calls `function(rank)` on each rank, and returns what each call returns.

    Each rank has its device selected and a default "nccl" group ready. Tensors come back on the
    CPU, and a rank that a fault has killed gives None. Raises FindingError, and issues a
    FindingWarning for each warning. The keywords are the options of `manyrank run`; `preload`
    names modules to import once for all calls, and `backend` may ask for real "nccl" or "gloo".
    """
    options = dict(locals())
    del options["function"], options["ranks"]
    answer = Call(function, ranks, options).make()
    for finding in answer.report["findings"]:
        if finding["severity"] == "warning":
            warnings.warn(FindingWarning(finding), stacklevel=2)
    return values_of(answer)


def inject(fault: Literal["kill", "oom", "comm-error"], at: int = 1) -> None:
    """Makes a fault strike the calling rank at its `at`-th NCCL call, or allocation, from now."""
    if not torch_compat.is_installed():
        raise RuntimeError("manyrank.inject works only in a rank with virtual devices")
    if at < 1:
        raise ValueError(f"a fault's calls count from 1, not {at}")
    torch_compat.native().inject(fault, at)


def show_output(output: Output) -> None:
    stream = sys.stdout if output.fd == 1 else sys.stderr
    stream.write(output.data.decode(errors="replace"))
    stream.flush()


@dataclass
class Call:
    """One call of run(), whose keywords are `options`. The marker also sets the other fields."""

    function: Callable[[int], Any]
    ranks: int
    options: dict[str, Any]
    show: Callable[[Output], None] = show_output
    terminal: tuple[int, int] = (0, 1)
    replay: Callable[[int], str] = "pass serial=True, seed={}".format

    def make(self) -> Answer:
        """Runs the job; with `explore`, until a seed fails."""
        request = self._request()
        with _open_descriptors(self.terminal) as terminal:
            answer = client.ask(request, terminal, self.show)
        # Other notices are shown only with an error, but this one casts doubt on a clean result.
        for notice in answer.report["notices"]:
            if notice.startswith(MISFIT_NOTICE_START):
                warnings.warn(notice, RuntimeWarning, stacklevel=3)
        for one in answer.report.get("like", {}).get("reasons", ()):
            text = "{calls} reductions could not follow the log, such as {example}: {reason}"
            warnings.warn(text.format(**one), RuntimeWarning, stacklevel=3)
        if has_error(answer) and (self.options.get("serial") or self.options.get("explore")):
            answer.report["notices"].append(f"To replay this order: {self.replay(answer.seed)}")
        return answer

    def _request(self) -> Request:
        options = dict(self.options)
        backend, preload = options.pop("backend", "virtual"), options.pop("preload", ())
        if not callable(self.function):
            raise TypeError(f"manyrank.run takes a function of the rank, not {self.function!r}")
        if backend not in get_args(Backend):
            raise ValueError(f"the backend is 'virtual', 'nccl' or 'gloo', not {backend!r}")
        settings = _checked_settings(self.ranks, options)
        if backend != "virtual":
            _check_real(backend, self.ranks, options)
        try:
            packed = pack_function(self.function)
        except Exception as error:
            raise TypeError(
                f"the function, or a value that it uses, cannot be sent to the ranks: {error}"
            ) from error
        return Request(
            self.ranks,
            options,
            backend,
            settings.controls.on_gpu,
            packed,
            client.environment() | variables_for_ranks(options),
            os.getcwd(),
            list(sys.path),
            {
                name: one
                for name, one in linecache.cache.items()
                if len(one) == 4 and one[1] is None
            },
            (preload,) if isinstance(preload, str) else tuple(preload),
        )


def has_error(answer: Answer) -> bool:
    return any(finding["severity"] == "error" for finding in answer.report["findings"])


def values_of(answer: Answer) -> list[Any]:
    """Raises FindingError, or what pytest.skip and pytest.xfail have raised in a rank."""
    __tracebackhide__ = True
    if has_error(answer):
        raise _error_of(answer)
    for outcome in answer.outcomes:
        if outcome.skip:
            import pytest

            getattr(pytest, outcome.skip[0])(outcome.skip[1])
    for rank, outcome in enumerate(answer.outcomes):
        if outcome.value is None and rank not in answer.report.get("killed_ranks", ()):
            raise RuntimeError(f"rank {rank} ended before its function returned")
    return [outcome.value and pickle.loads(outcome.value) for outcome in answer.outcomes]


def gpu_count() -> int:
    import torch

    return 0 if torch_compat.is_installed() else int(torch.cuda.device_count())


def needs_simulation(options: dict[str, Any]) -> list[str]:
    """The names of the given options that real NCCL and Gloo cannot honour."""
    names = [
        name for name, one in OPTIONS.items() if one.needs_virtual_devices and options.get(name)
    ]
    shares_gpus = options.get("backend") == "nccl" and options.get("nodes", 1) != 1
    return names + ["nodes"] * shares_gpus + ["on"] * (options.get("on") == "gpu")


def _checked_settings(ranks: int, options: dict[str, Any]) -> Settings:
    try:
        claim_outputs([], options, client.CALLERS_OWN)
        if isinstance(ranks, int) and ranks > MAX_RANKS:  # here a dry run has all of its ranks too
            raise UsageError(f"a job has from 1 to {MAX_RANKS} ranks or devices, not {ranks}")
        return make_settings(ranks, hidden=client.CALLERS_OWN, **options)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _check_real(backend: Backend, ranks: int, options: dict[str, Any]) -> None:
    if names := needs_simulation(options | {"backend": backend}):
        raise ValueError(f"{names[0]} needs virtual devices, but the backend is {backend!r}")
    if backend == "nccl" and gpu_count() < ranks:
        raise ValueError(
            f"real NCCL needs a GPU for each of {ranks} ranks, but there are {gpu_count()}"
        )


def _error_of(answer: Answer) -> FindingError:
    first = answer.report["findings"][0]
    raised = [answer.outcomes[rank] for rank in first["ranks"] if answer.outcomes[rank].traceback]
    if raised and first["kind"] == "rank-failed":
        first.setdefault("traceback", raised[0].traceback)
    error = FindingError(answer.report)
    if raised and raised[0].error:
        with contextlib.suppress(Exception):  # many exceptions cannot be unpickled
            error.__cause__ = pickle.loads(raised[0].error)
    return error


@contextlib.contextmanager
def _open_descriptors(fds: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Replaces a closed descriptor with /dev/null. A daemon may have closed 0 and 1."""
    with open(os.devnull, "r+b") as null:

        def usable(fd: int) -> int:
            try:
                os.fstat(fd)
            except OSError:
                return null.fileno()
            return fd

        yield usable(fds[0]), usable(fds[1])
