"""Tells the engine how a process ends, and at which of the user's lines."""

import contextlib
import faulthandler
import functools
import io
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from manyrank import _core, internal_error
from manyrank.cluster import commands, mistakes
from manyrank.cluster.variables import own_rank
from manyrank.torch_compat import memory_roles, poison, registry, state
from manyrank.torch_compat.state import native

# Holds the launcher's rank once a process has taken it as its own; its children inherit both.
CLAIM_VARIABLE = "MANYRANK_CLAIMED_RANK"

NO_GPU_OF_ITS_OWN = ("invalid device ordinal", "duplicate-device: ")

PATCHES = registry.Patches("the job must learn of each rank's failure")

# Gives the FileGrade of a file's name, as a number.
_grade: Callable[[bytes], int]
# The id of the process that has claimed the launcher's rank, if it is this one or an ancestor.
_claiming_process = 0
# Whether device memory is host memory, which can be searched for poison.
_looks_for_poison = False
# Mistakes that a stand-in has raised as errors, which a program may catch. Each has a part of the
# error's message, and the function that reports its finding if that error ends a thread.
findings_if_uncaught: dict[str, Callable[[], None]] = {}


def file_prefixes() -> list[tuple[bytes, Any]]:
    """Sorts source files into the user's, libraries' and the framework's, by how their paths begin.

    A finding names the innermost line of the highest grade, so a user's line if there is one.
    """
    grades = native().FileGrade
    frameworks = [Path(torch.__file__).parent, Path(__file__).parents[1]]
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    return [
        (os.fsencode(f"{frameworks[0]}/testing/_internal/"), grades.library),  # torch's own tests
        *((os.fsencode(f"{folder}/"), grades.framework) for folder in frameworks),
        (os.fsencode(sysconfig.get_path("scripts") + "/manyrank"), grades.framework),
        *((os.fsencode(f"{folder}/"), grades.library) for folder in libraries),
        (os.fsencode(sysconfig.get_path("stdlib") + "/"), grades.framework),
        (b"<string>", grades.library),
        # tf.function runs a rewritten copy of the user's code, from a temporary file.
        (os.path.join(os.getenvb(b"TMPDIR") or b"/tmp", b"__autograph_generated"), grades.library),
        *((name, grades.user) for name in (b"<stdin", b"<python-input", b"<ipython-input")),
        (b"<", grades.framework),
    ]


def install(grade: Callable[[bytes], int], on_gpu: bool = False) -> None:
    global _grade, _looks_for_poison
    _grade, _looks_for_poison = grade, not on_gpu
    if commands.is_python_launcher(sys.orig_argv):
        # It may have a rank as a task of srun's, but the ranks are those that it starts.
        os.environ.pop(CLAIM_VARIABLE, None)
    elif (rank := own_rank()) is not None and rank != os.environ.get(CLAIM_VARIABLE):
        claim_rank()
        if rank.isdecimal() and not state.hosts_job and not state.ranks_connect:
            native().report_early_exit_as(int(rank))
            with contextlib.suppress(RuntimeError):  # the job is gone
                faulthandler.register(native().STACK_SIGNAL, native().offer_stack_as(int(rank)))
    # An unbuffered print() writes its line in pieces, between which other ranks write theirs.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.write_through:
        sys.stdout.reconfigure(write_through=False, line_buffering=True)
    PATCHES.apply()
    _hook_exceptions()
    _hook_thread_exceptions()
    _hook_orderly_exit()
    _hook_abrupt_exit()


def claim_rank() -> None:
    """Makes this process the launcher's rank. Its children inherit RANK, but are not that rank."""
    global _claiming_process
    _claiming_process = os.getpid()
    os.environ[CLAIM_VARIABLE] = own_rank() or ""


def is_launched_rank() -> bool:
    """Whether a launcher has started this very process as a rank."""
    return _claiming_process == os.getpid() and not state.hosts_job and not state.ranks_connect


def is_users_file(file: str) -> bool:
    return _grade(os.fsencode(file)) == int(native().FileGrade.user)


def is_frameworks_file(file: str) -> bool:
    """Whether it belongs to Python, torch or manyrank."""
    return _grade(os.fsencode(file)) == int(native().FileGrade.framework)


def offer_stack() -> None:
    """Lets the host ask for this process's stacks, which it shows for a stall."""
    # The main thread's id is its process's. Before 3.13, `native_id` is the parent's after a fork.
    faulthandler.register(native().STACK_SIGNAL, native().offer_stack(os.getpid()))


def offer_stack_if_main() -> None:
    if threading.current_thread() is threading.main_thread():
        offer_stack()


def note_poison(error: BaseException) -> str:
    """If poison is the likely cause of the error, adds a note that says so, and returns it."""
    notes = getattr(error, "__notes__", [])
    with contextlib.suppress(Exception):  # the error must be reported, whatever it holds
        if known := [note for note in notes if note.endswith(poison.ADVICE)]:
            return str(known[0])
        if _looks_for_poison and (hint := poison.hint_for(error, is_users_file)):
            error.add_note(hint)
            return hint
    return ""


def report(error: BaseException, with_traceback: bool = False) -> None:
    """Does nothing in a process that is no rank, or whose job is gone."""
    is_ours = isinstance(error, _core.InternalError) or internal_error.is_own_bug(error)
    if is_ours and internal_error.tell_job(error):
        return
    _flag_cause_of(error)
    file, line = _site_of(error)
    summary = type(error).__name__
    with contextlib.suppress(Exception):  # of the error's own __str__
        summary = f"{summary}: {error}".strip().splitlines()[0]
    if any(sign in summary for sign in NO_GPU_OF_ITS_OWN):
        mistakes.check_room_for_ranks()
    if hint := note_poison(error):
        summary = f"{summary} ({hint})"
    details = "".join(traceback.format_exception(error)) if with_traceback else ""
    with contextlib.suppress(RuntimeError, ValueError):
        if not native().has_joined():
            if _claiming_process != os.getpid():
                return
            native().identify("", int(own_rank() or ""), 0)
        registry.post_notices()
        if isinstance(error, torch.OutOfMemoryError):
            memory_roles.note_end(is_out_of_memory=True)
        begin_exit()
        native().report_failure(
            "out-of-memory" if isinstance(error, torch.OutOfMemoryError) else "rank-failed",
            summary.encode(errors="replace"),
            file,
            line,
            details.encode(errors="replace"),
        )


def _flag_cause_of(error: BaseException) -> None:
    """Goes by the text, since TensorFlow replaces an error that leaves a graph with its own."""
    text = "".join(traceback.format_exception(error)) if findings_if_uncaught else ""
    for message in [message for message in findings_if_uncaught if message in text]:
        with contextlib.suppress(RuntimeError):  # the finding has ended the job
            findings_if_uncaught[message]()


def begin_exit() -> None:
    """The rank's program is over. A finding no longer ends the rank before its exit handlers."""
    _quiet_findings_at_exit()
    memory_roles.note_end()
    native().begin_exit()


def is_repeated_finding(error: BaseException | None) -> bool:
    """After a finding, each NCCL call that waits raises it again. The report has it once."""
    return isinstance(error, RuntimeError) and str(error).partition(": ")[0] in _core.KINDS


@functools.cache
def _quiet_findings_at_exit() -> None:
    show = sys.unraisablehook

    def show_unless_finding(unraisable: Any) -> None:
        if not is_repeated_finding(unraisable.exc_value):
            show(unraisable)

    sys.unraisablehook = show_unless_finding


def _end_despite_finding(end: Callable[..., None], group: Any) -> None:
    """After an error, a program may end its group and go on, which works on a cluster."""
    try:
        end(group)
    except RuntimeError as error:
        if not is_repeated_finding(error):
            raise


PATCHES.wrap("torch.distributed.ProcessGroup.shutdown")(_end_despite_finding)
PATCHES.wrap("torch.distributed.ProcessGroup.abort")(_end_despite_finding)


def _site_of(error: BaseException) -> tuple[bytes, int]:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    graded = [(_grade(os.fsencode(file)), os.fsencode(file), line) for file, line in places]
    grade, file, line = max(reversed(graded), key=lambda place: place[0], default=(0, b"", 0))
    return (file, line) if grade else (b"", 0)


def _hook_exceptions() -> None:
    show = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        note_poison(error)
        show(kind, error, frames)
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if not interactive and not isinstance(error, KeyboardInterrupt):
            report(error)

    sys.excepthook = excepthook


def _hook_thread_exceptions() -> None:
    """Wraps the caller of threading.excepthook, since a test runner replaces that hook itself."""
    make_invoker = threading._make_invoke_excepthook  # type: ignore[attr-defined]

    def invoke_and_flag(invoke: Callable[[Any], None], thread: threading.Thread) -> None:
        error = sys.exc_info()[1]
        invoke(thread)
        if error is not None:
            _flag_cause_of(error)

    vars(threading)["_make_invoke_excepthook"] = lambda: functools.partial(
        invoke_and_flag, make_invoker()
    )


@PATCHES.wrap("torch.multiprocessing.spawn._wrap")
def _report_spawned_failure(run_child: Callable[..., None], *args: Any) -> None:
    """mp.spawn catches its children's exceptions, so sys.excepthook does not see them."""
    try:
        run_child(*args)
    except SystemExit as request:
        if isinstance(request.__context__, Exception) and request.code:
            report(request.__context__)
        raise


def _hook_orderly_exit() -> None:
    """Python calls this function to wait for its threads, and runs the exit handlers next."""
    join_threads = threading._shutdown  # type: ignore[attr-defined]

    @functools.wraps(join_threads)
    def join_and_begin_exit() -> None:
        join_threads()
        if native().has_joined():
            begin_exit()

    threading._shutdown = join_and_begin_exit  # type: ignore[attr-defined]


def _hook_abrupt_exit() -> None:
    """Forked multiprocessing children end with os._exit, which must not look like a crash."""
    leave = os._exit

    @functools.wraps(leave)
    def report_and_leave(status: int) -> NoReturn:
        native().report_exit(status)
        _core.finish_hosting(status)
        leave(status)

    os._exit = report_and_leave
