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
from typing import NoReturn, Protocol

import torch

from manyrank import _core, internal_error, torch_compat
from manyrank.cluster import labels
from manyrank.gpu import real_nccl
from manyrank.launch import rank_exit
from manyrank.launch.rank_setup import RankSetup
from manyrank.launch.settings import Settings
from manyrank.torch_compat import cuda_variables, debugger, failures, installation
from manyrank.training import checks


class ForkingJob(Protocol):
    """The part of a RanksJob that its ranks use."""

    settings: Settings

    def run_rank(self, rank: int) -> int: ...
    def terminal(self) -> tuple[int, int]: ...


def live(job: ForkingJob, setups: list[RankSetup], host: int) -> NoReturn:
    """Runs in the child of the process `host`. There are several setups if ranks are threads."""
    status, inherited = 1, list(sys.modules)
    try:
        _core.signal_when_orphaned(signal.SIGKILL)
        if os.getppid() == host:
            debugger.install(job.terminal())
            _become_fresh(setups[0])
            status = (
                _live_as_threads(job, setups)
                if job.settings.threads
                else _live_alone(job, setups[0])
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
            # manyrank wraps os._exit in Python code. A second Ctrl-C in that wrapper must not make
            # this child return into its parent's code.
            posix._exit(status)


def report(error: BaseException) -> None:
    """The host process prints the traceback, so that N ranks with one bug show it once."""
    frames = error.__traceback__
    error.__traceback__ = frames.tb_next if frames else None
    if not getattr(sys.excepthook, "__module__", "").startswith(("manyrank", "torch")):
        with contextlib.suppress(Exception, SystemExit):  # the first error is the one to report
            sys.excepthook(type(error), error, error.__traceback__)
    # Reporting the error ends the job and starts the rank's time limit, so flush first.
    rank_exit.flush_files()
    failures.report(error, with_traceback=True)


def _live_alone(job: ForkingJob, setup: RankSetup) -> int:
    for sink in setup.sinks.values():
        os.close(sink)
    _become_rank(job, setup, {})
    if job.settings.recipe:
        real_nccl.enter(job.settings.recipe, setup.rank)
    if torch_compat.is_installed():
        installation.connect(setup.address)
        torch_compat.native().become_rank(setup.rank, setup.address.node, setup.address.devices)
        failures.claim_rank()
        failures.offer_stack()
        torch_compat.native().take_turn()
    try:
        return job.run_rank(setup.rank)
    except KeyboardInterrupt:
        # The host process passes the signal on, and that second one must not stop the exit.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return 128 + signal.SIGINT


def _live_as_threads(job: ForkingJob, setups: list[RankSetup]) -> int:
    from manyrank.launch import rank_threads

    def life(rank: int) -> int:
        _become_rank(job, setups[rank], setups[rank].sinks)
        torch_compat.native().take_turn()
        return job.run_rank(rank)

    rank_threads.run([(setup.address.node, setup.address.devices) for setup in setups], life)
    return 0


def _become_fresh(setup: RankSetup) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for fd, sink in setup.sinks.items():
        os.dup2(sink, fd)
    gc.enable()


def _become_rank(job: ForkingJob, setup: RankSetup, descriptors: dict[int, int]) -> None:
    os.environ.update(setup.variables)
    if labels.HOST_VARIABLE in setup.variables:
        labels.install()
    if job.settings.launcher != "torchrun":
        from manyrank.stand_ins import mpi

        mpi.install()
    if job.settings.controls.dry_run:
        checks.become_dry_run()
    if job.settings.controls.on_gpu:
        cuda_variables.DEVICE_COUNT.set(setup.address.devices)
    # Unbuffered, as under torchrun, so that a rank that is ended has lost no output.
    for name, fd in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        raw = io.FileIO(descriptors.get(fd, fd), "w", closefd=False)
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    # Forked ranks would share their seeds, which would hide a missing broadcast. In a serial run,
    # the new seeds follow from the job's, so that the run can be repeated.
    controls = job.settings.controls
    random.seed(f"{controls.seed} {setup.rank}" if controls.serial else None)
    torch.default_generator.manual_seed(random.getrandbits(63))
    if controls.serial:
        torch.cuda.manual_seed_all(random.getrandbits(63))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(random.getrandbits(32))
