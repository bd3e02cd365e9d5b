"""The life of one forked rank, which must look to its program like a fresh interpreter."""

import contextlib
import gc
import io
import os
import posix
import random
import signal
import sys
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import torch

from manyrank import _core, torch_compat
from manyrank.activation import JOB_VARIABLE
from manyrank.cluster import labels
from manyrank.gpu import real_nccl
from manyrank.launch import internal_error, rank_exit
from manyrank.launch.settings import NODE_VARIABLE, published_job
from manyrank.torch_compat import cuda_variables, debugger, failures, installation

if TYPE_CHECKING:
    from manyrank.launch.ranks import RanksJob


@dataclass(frozen=True)
class Seat:
    rank: int
    variables: dict[str, str]
    sinks: dict[int, int]  # what replaces standard output and error

    @property
    def node(self) -> int:
        return int(self.variables[NODE_VARIABLE])

    @property
    def devices(self) -> int:
        return int(self.variables[JOB_VARIABLE].rpartition(":")[2])


def live(job: "RanksJob", seats: list[Seat], host: int) -> NoReturn:
    """There are several seats if the ranks are threads."""
    status, inherited = 1, list(sys.modules)
    try:
        _core.signal_when_orphaned(signal.SIGKILL)
        if os.getppid() == host:
            debugger.install(job.terminal())
            _become_fresh(seats[0])
            status = (
                _live_as_threads(job, seats) if job.settings.threads else _live_alone(job, seats[0])
            )
            rank_exit.shut_down(inherited)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException as error:
        if not internal_error.tell_job(error):
            traceback.print_exc()
    finally:
        try:
            os._exit(status)
        finally:
            # os._exit has a hook in Python. A second Ctrl-C there must not return into the host.
            posix._exit(status)


def report(error: BaseException) -> None:
    """The host prints the traceback, so that N ranks with one bug show it once."""
    frames = error.__traceback__
    error.__traceback__ = frames.tb_next if frames else None
    if not getattr(sys.excepthook, "__module__", "").startswith(("manyrank", "torch")):
        with contextlib.suppress(Exception, SystemExit):  # the first error is the one to report
            sys.excepthook(type(error), error, error.__traceback__)
    # The report ends the job, and the rank has only so long to exit.
    rank_exit.flush_files()
    failures.report(error, with_traceback=True)


def _live_alone(job: "RanksJob", seat: Seat) -> int:
    for sink in seat.sinks.values():
        os.close(sink)
    _sit_down(job, seat, {})
    if job.settings.recipe:
        real_nccl.enter(job.settings.recipe, seat.rank)
    if torch_compat.is_installed():
        installation.connect(published_job())
        torch_compat.native().take_seat(seat.rank, seat.node, seat.devices)
        failures.claim_rank()
        failures.offer_stack()
        torch_compat.native().take_turn()
    try:
        return job.run_rank(seat.rank)
    except KeyboardInterrupt:
        # The host passes the terminal's signal on, and that second one must not stop the exit.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return 128 + signal.SIGINT


def _live_as_threads(job: "RanksJob", seats: list[Seat]) -> int:
    from manyrank.launch import rank_threads

    def life(rank: int) -> int:
        _sit_down(job, seats[rank], seats[rank].sinks)
        torch_compat.native().take_turn()
        return job.run_rank(rank)

    rank_threads.run([(seat.node, seat.devices) for seat in seats], life)
    return 0


def _become_fresh(seat: Seat) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for fd, sink in seat.sinks.items():
        os.dup2(sink, fd)
    gc.enable()


def _sit_down(job: "RanksJob", seat: Seat, descriptors: dict[int, int]) -> None:
    os.environ.update(seat.variables)
    if labels.HOST_VARIABLE in seat.variables:
        labels.install()
    if job.settings.launcher != "torchrun":
        from manyrank.stand_ins import mpi

        mpi.install()
    if job.settings.controls.on_gpu:
        cuda_variables.DEVICE_COUNT.set(seat.devices)
    # Unbuffered, as under torchrun, so that a rank that is ended has lost no output.
    for name, fd in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        raw = io.FileIO(descriptors.get(fd, fd), "w", closefd=False)
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    # Ranks that start with equal seeds would hide a missing broadcast. A serial run must repeat.
    controls = job.settings.controls
    random.seed(f"{controls.seed} {seat.rank}" if controls.serial else None)
    torch.default_generator.manual_seed(random.getrandbits(63))
    if controls.serial:
        torch.cuda.manual_seed_all(random.getrandbits(63))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(random.getrandbits(32))
