"""`import horovod`, in a job's processes. Another Python may run this, so it needs no manyrank."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__version__ = "0.28.1"
__path__: "list[str]" = []

_OURS = "manyrank.stand_ins.horovod"
_PARTS = ("", ".mpi_ops", ".compression", ".functions", ".sync_batch_norm")
# Each of Horovod's modules, and how the name ends of the stand-in's module that has its contents.
_PROVIDED: "dict[str, str | None]" = {
    **{f"torch{part}": "" for part in (*_PARTS, ".optimizer")},
    **{f"tensorflow{part}": ".tf.interface" for part in (*_PARTS, ".util")},
    **dict.fromkeys(("keras", "tensorflow.keras"), ".tf.keras"),
    **dict.fromkeys(("keras.callbacks", "tensorflow.keras.callbacks"), ".tf.callbacks"),
    **dict.fromkeys(("common", "runner", "runner.util", "runner.common", "runner.common.util")),
    "common.exceptions": ".errors",
    "common.process_sets": ".process_sets",
    **dict.fromkeys(("runner.util.threads", "runner.common.util.env"), ".runner"),
}


class _Missing(NotImplementedError, AttributeError):
    pass


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        package, _, rest = name.partition(".")
        if package != "horovod" or not rest:
            return None
        if rest not in _PROVIDED:
            raise ModuleNotFoundError(f"manyrank's stand-in for Horovod has no {name}", name=name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        ending = _PROVIDED[module.__name__.partition(".")[2]]
        if "keras" in module.__name__:
            importlib.import_module("horovod.tensorflow")
        ours = None if ending is None else importlib.import_module(_OURS + ending)
        for name, value in vars(ours).items() if ours else ():
            if not name.startswith("__") and not isinstance(value, ModuleType):
                setattr(module, name, value)
        vars(module)["__getattr__"] = lambda name: _look_up(module.__name__, name, ours)


def _look_up(module: str, name: str, ours: "ModuleType | None") -> Any:
    if ours and f"{module}.{name}".partition(".")[2] in _PROVIDED and name != "keras":
        return importlib.import_module(f"{module}.{name}")
    value = None if name.startswith("__") else getattr(ours, name, None)
    if value is None or isinstance(value, ModuleType):
        raise _Missing(f"manyrank's stand-in for Horovod has no {module}.{name}")
    return value


def __getattr__(name: str) -> Any:
    return _look_up("horovod", name, None)


def _step_aside() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules["horovod"]
    importlib.import_module("horovod")


# The real launcher needs the real package.
if os.path.basename(sys.argv[0]) == "horovodrun" or importlib.util.find_spec("manyrank") is None:
    _step_aside()
else:
    sys.meta_path.insert(0, _Finder())
