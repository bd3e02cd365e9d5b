"""Lets a module that has moved since it was released be imported by its earlier name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package's modules have moved with it, unless they have a row of their own.
MOVED = {
    "card": "gpu.card",
    "cli_options": "cli.options",
    "cluster.mpi": "stand_ins.mpi",
    "cluster.options": "cli.cluster_options",
    "conform": "gpu.conform",
    "conform.cli": "cli.conform",
    "device": "torch_compat",
    "device.kernel_table": "torch_compat.registry",
    "doctor": "cli.doctor",
    "extension": "build.extension",
    "forkserver": "launch.forkserver",
    "horovod": "stand_ins.horovod",
    "marked_test": "marker.marked_test",
    "parity.entries": "training.entries",
    "parity.feeds": "training.feeds",
    "parity.layouts": "training.layouts",
    "parity.names": "training.names",
    "parity.optimizers": "training.optimizers",
    "real_nccl": "gpu.real_nccl",
    "torch_paths": "build.torch_paths",
}


def present_name(name: str) -> str | None:
    """Of a module that was released as `name`. None if it has not moved."""
    package, _, module = name.partition(".")
    if package != "manyrank":
        return None
    if module in MOVED:
        return f"manyrank.{MOVED[module]}"
    parent, _, leaf = module.rpartition(".")
    return f"manyrank.{MOVED[parent]}.{leaf}" if parent in MOVED else None


def spec_for(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Alias()) if present_name(name) else None  # type: ignore[arg-type]


class _Alias:
    """Puts the present module into sys.modules under its earlier name."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = present_name(module.__name__)
        assert name is not None
        sys.modules[module.__name__] = importlib.import_module(name)
