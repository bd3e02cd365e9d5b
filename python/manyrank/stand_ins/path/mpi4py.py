"""`import mpi4py`, in a job's processes. Another Python may run this, so it needs no manyrank.

A rank on a simulated node has no real MPI above it, and gets the stand-in. Any other process gets
the real package.
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

_RANK_VARIABLES = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "HOROVOD_RANK"}


def _import_real() -> None:
    folders = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("mpi4py", folders)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'mpi4py'", name="mpi4py")
    module = sys.modules["mpi4py"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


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


if (
    "MANYRANK_HOST" in os.environ
    and _RANK_VARIABLES & os.environ.keys()
    and importlib.util.find_spec("manyrank")
):
    importlib.import_module("manyrank.stand_ins.mpi").install()
    if __name__ == "__main__":
        _run_program()
else:
    _import_real()
    if __name__ == "__main__":
        runpy.run_module("mpi4py", run_name="__main__", alter_sys=True)
