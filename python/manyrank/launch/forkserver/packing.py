"""How functions reach the ranks, and values come back."""

import contextlib
import importlib
import io
import marshal
import operator
import pkgutil
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


def pack_function(function: object) -> bytes:
    with tests_by_value():
        return FunctionPickler.pack(function)


@contextlib.contextmanager
def tests_by_value() -> Iterator[None]:
    """Pickles test modules by value.

    A rank that imported one would miss pytest's rewritten assertions.
    """
    known = cloudpickle.list_registry_pickle_by_value()
    tests = [
        module
        for name, module in list(sys.modules.items())
        if name not in known and is_test_module(name, module)
    ]
    for module in tests:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in tests:
            cloudpickle.unregister_pickle_by_value(module)


def pack_result(value: object) -> bytes:
    """The caller has no devices, so tensors come back on the CPU."""
    return _ResultPickler.pack(value)


def is_test_module(name: str, module: object) -> bool:
    """Whether pytest has rewritten the module's assertions, and it is no installed plugin."""
    members = vars(module) if type(module) is type(sys) else {}
    file = members.get("__file__") or ""
    return (
        "@pytest_ar" in members
        and members.get("__name__") == name
        and not name.startswith("manyrank.")
        and "-packages/" not in file
    )


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._cells: dict[int, tuple[CellType, CellType]] = {}

    @classmethod
    def pack(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        # From 3.1.3 on, cloudpickle drops the name of the code's file, which findings need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle knows no subclass of ModuleType, such as that of torch.backends.cudnn.
        is_subclass = issubclass(type(value), ModuleType) and type(value) is not ModuleType
        if is_subclass and (name := value.__name__) in sys.modules and sys.modules[name] is value:
            return importlib.import_module, (name,)
        if type(value).__module__ == "torch._ops" and (name := _operator_name(value)):
            return _torch_operator, (name,)
        # A compiled class cannot go by value, and torch keeps some under another name.
        if type(value).__name__ == "pybind11_type":
            for name, member in vars(sys.modules.get(value.__module__, sys)).items():
                if member is value:
                    return pkgutil.resolve_name, (f"{value.__module__}:{name}",)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented and value.__closure__:
            # cloudpickle makes new cells for each function and fills them later, so two closures
            # would no longer share a variable. Here one empty cell stands for each of the original.
            make, arguments, *rest = reduced
            cells = tuple(
                self._cells.setdefault(id(cell), (cell, CellType()))[1]
                for cell in value.__closure__
            )
            return make, (*arguments[:-1], cells), *rest
        return reduced


def _operator_name(value: Any) -> str | None:
    """The name under torch.ops, like "aten.add.Tensor", of an object that pickle cannot handle."""
    ops = sys.modules["torch._ops"]
    if isinstance(value, ops._OpNamespace):
        return str(value.name)
    return str(value) if isinstance(value, ops.OpOverloadPacket | ops.OpOverload) else None


def _torch_operator(name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module("torch").ops)


class _ResultPickler(FunctionPickler):
    def reducer_override(self, value: Any) -> Any:
        import torch
        from torch.distributed._functional_collectives import AsyncCollectiveTensor
        from torch.distributed.tensor import DTensor

        if isinstance(value, DTensor):
            raise TypeError("a DTensor cannot leave its rank: return full_tensor() or to_local()")
        if not isinstance(value, torch.Tensor) or not (value.is_cuda or value.grad_fn):
            return super().reducer_override(value)
        plain = value.wait() if isinstance(value, AsyncCollectiveTensor) else value
        copy = plain.detach().cpu()
        if isinstance(value, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, value.requires_grad)
        return copy.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
