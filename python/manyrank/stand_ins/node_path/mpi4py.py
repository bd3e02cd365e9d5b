"""`import mpi4py`, in a submitted job, whose processes have no real MPI above them."""

import os
import runpy
import sys

from manyrank.stand_ins import mpi


def _run_program() -> None:
    """`python -m mpi4py` only makes an exception end all ranks, which manyrank does anyway."""
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("manyrank's stand-in for mpi4py runs only `-m mpi4py SCRIPT` and `-m MODULE`")
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


mpi.install()
if __name__ == "__main__":
    _run_program()
