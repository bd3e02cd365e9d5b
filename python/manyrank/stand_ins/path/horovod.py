"""`import horovod`, in a job's processes. Another Python may run this, so it needs no manyrank."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

__version__ = "0.28.1"
__path__: "list[str]" = []

_PROVIDED = ("", ".mpi_ops", ".compression", ".functions", ".optimizer")


class _Missing(NotImplementedError, AttributeError):
    pass


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in [f"horovod.torch{part}" for part in _PROVIDED]:
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("horovod."):
            raise ModuleNotFoundError(f"manyrank's stand-in for Horovod has no {name}", name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module("manyrank.stand_ins.horovod")
        public = {
            name: value
            for name, value in vars(ours).items()
            if not name.startswith("_") and not isinstance(value, ModuleType)
        }
        vars(module).update(public, __getattr__=ours.__getattr__)


def __getattr__(name: str) -> NoReturn:
    raise _Missing(f"manyrank's stand-in for Horovod has no horovod.{name}")


def _step_aside() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules["horovod"]
    importlib.import_module("horovod")


# The real launcher needs the real package.
if os.path.basename(sys.argv[0]) == "horovodrun" or importlib.util.find_spec("manyrank") is None:
    _step_aside()
else:
    sys.meta_path.insert(0, _Finder())
