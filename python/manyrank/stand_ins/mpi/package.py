"""The package `mpi4py`, apart from its module `MPI`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from manyrank.stand_ins.mpi.errors import refusal_of, refuse


class _Settings(ModuleType):
    """`mpi4py.rc`, which is set by assignment or by a call. Only `irecv_bufsz` matters here."""

    initialize = threads = fast_reduce = recv_mprobe = True
    thread_level, finalize, errors = "multiple", None, "exception"
    irecv_bufsz = 32768

    def __call__(self, **settings: Any) -> None:
        vars(self).update(settings)


rc = _Settings("mpi4py.rc")


class _OtherModules:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        # If the error had the module's name, `from mpi4py import ...` would replace its message.
        if name.startswith("mpi4py."):
            raise ModuleNotFoundError(refusal_of(name))


def install(mpi: ModuleType) -> None:
    package = ModuleType("mpi4py")
    vars(package).update(
        MPI=mpi,
        rc=rc,
        __getattr__=lambda name: refuse(f"mpi4py.{name}"),
        __path__=[],
        __spec__=ModuleSpec("mpi4py", None, is_package=True),
        __version__="4.1.0",
    )
    sys.modules.update({"mpi4py": package, "mpi4py.MPI": mpi, "mpi4py.rc": rc})
    sys.meta_path.insert(0, _OtherModules())
