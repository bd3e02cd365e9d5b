"""Child processes that never outlive the recorder. A rank left behind would spin on the GPU."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

PACKAGE_PARENT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 4
LOG_BYTES = 1 << 18
_SET_PARENT_DEATH_SIGNAL = 1


def die_with(parent: int) -> None:
    """Call in a new child of `parent`."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def exit_on_stop_signals() -> None:
    """Makes a stop signal unwind the stack, so that children end and scratch folders go."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))


@contextlib.contextmanager
def running(
    command: Sequence[str],
    out: IO[bytes],
    err: IO[bytes],
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Ends the command and its process group on the way out."""
    parent = os.getpid()
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=err,
        start_new_session=True,
        preexec_fn=lambda: die_with(parent),
    )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver can ignore even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def from_this_package(module: str, *python_options: str) -> list[str]:
    """The command that runs a module of this copy of manyrank, whether it is installed or not."""
    path = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), os.getenv("PYTHONPATH")]))
    return ["env", f"PYTHONPATH={path}", sys.executable, *python_options, "-m", module]


def on_virtual_devices(devices: int, command: Sequence[str]) -> list[str]:
    """The same command under the installed manyrank, in place of a GPU and NCCL."""
    options = f"--devices {devices} --on cpu --silence overflow --report".split()
    return [sys.executable, "-m", "manyrank", "exec", *options, "report.json", "--", *command]


def excerpt(log: bytes) -> bytes:
    """Keeps the start and the end of a long log, so that the output folder stays small."""
    if len(log) <= LOG_BYTES:
        return log
    gap = f"\n[{len(log) - LOG_BYTES} bytes left out]\n".encode()
    return log[: LOG_BYTES // 2] + gap + log[-LOG_BYTES // 2 :]
