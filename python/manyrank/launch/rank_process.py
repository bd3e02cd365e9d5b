"""The life of one forked rank, which must look to its script like a fresh interpreter."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import io
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

import torch

from manyrank import _core, device
from manyrank.device import failures
from manyrank.settings import published_job

if TYPE_CHECKING:
    from manyrank.launch.script import Program


def live(
    program: "Program", rank: int, host: int, sinks: Sequence[int], prepare: Callable[[int], None]
) -> NoReturn:
    """`sinks` replace standard output and error."""
    status = 1
    try:
        _core.signal_when_orphaned(signal.SIGKILL)
        if os.getppid() == host:
            _become_fresh(sinks)
            device.native().take_seat(rank, published_job().node)
            failures.claim_rank()
            prepare(rank)
            status = _run(program)
            _shut_down()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _become_fresh(sinks: Sequence[int]) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for fd, sink in enumerate(sinks, start=1):
        os.dup2(sink, fd)
        os.close(sink)
    # Unbuffered, as under torchrun, so that a rank that is ended has lost no output.
    for name, fd in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        raw = io.FileIO(fd, "w", closefd=False)
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    # Ranks that start with equal seeds would hide a missing broadcast. `random` reseeds itself.
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    gc.enable()


def _run(program: "Program") -> int:
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = [program.target, *program.arguments]
    path = os.path.abspath(program.target)
    folder = os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(path))
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
    try:
        if program.is_module:
            runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        _report(error)
        return 1
    return 0


def _report(error: BaseException) -> None:
    """The host prints the traceback, so that N ranks with one bug show it once."""
    frames = error.__traceback__
    error.__traceback__ = frames.tb_next if frames else None
    if not getattr(sys.excepthook, "__module__", "").startswith(("manyrank", "torch")):
        sys.excepthook(type(error), error, error.__traceback__)
    # The report ends the job, so what the rank has written must be safe first.
    _flush_files()
    failures.report(error, with_traceback=True)


def _shut_down() -> None:
    """What a script can notice of Python's finalization, without the time to unload torch."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush_files()
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    _flush_files()


def _flush_files() -> None:
    for item in gc.get_objects():
        if issubclass(type(item), io.IOBase):
            with contextlib.suppress(Exception):
                item.flush()
    ctypes.CDLL(None).fflush(None)
