"""`mpi4py.MPI` for ranks that only seem to have mpirun or srun above them.

Real MPI would make each a world of one, in silence.
"""

# ruff: noqa: F401
import contextlib
import socket
import sys
import time
from typing import Any

import torch  # first, since that makes this process a part of its job

from manyrank.stand_ins.mpi import constants, errors, package, requests, world
from manyrank.stand_ins.mpi.comm import COMM_NULL, COMM_SELF, COMM_WORLD, Comm, Group
from manyrank.stand_ins.mpi.constants import (
    ANY_SOURCE,
    ANY_TAG,
    COMM_TYPE_SHARED,
    IN_PLACE,
    PROC_NULL,
    THREAD_FUNNELED,
    THREAD_MULTIPLE,
    THREAD_SERIALIZED,
    THREAD_SINGLE,
    UNDEFINED,
    Datatype,
    Op,
)
from manyrank.stand_ins.mpi.errors import Missing
from manyrank.stand_ins.mpi.requests import Request, Status

Intracomm, Wtime, INFO_NULL = Comm, time.perf_counter, None
globals().update(constants.DATATYPES, Exception=errors.MpiError)
globals().update({op.name: op for op in constants.OPS})


def __getattr__(name: str) -> Any:
    errors.refuse(name)


def Get_processor_name() -> str:
    return socket.gethostname()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Get_version() -> tuple[int, int]:
    return 3, 1


def Get_library_version() -> str:
    return "manyrank's stand-in for MPI"


def Init() -> None:
    world.current().join()


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    Init()
    return Query_thread()


def Query_thread() -> int:
    return THREAD_SERIALIZED


def Is_initialized() -> bool:
    return True


def Finalize() -> None:
    world.current().is_finalized = True


def Is_finalized() -> bool:
    return world.current().is_finalized


def install() -> None:
    package.install(sys.modules[__name__])
    # Messages may come from now on. A rank's child that imports mpi4py finds the address taken.
    with contextlib.suppress(OSError):
        requests.mailbox()
