"""How functions reach the ranks, and values come back."""

import io
import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle


def pack_function(function: object) -> bytes:
    """Test modules go by value: a rank could not import them as pytest has, with its assertions."""
    known = cloudpickle.list_registry_pickle_by_value()
    tests = [
        module
        for name, module in list(sys.modules.items())
        if name not in known and _is_test_module(name, module)
    ]
    for module in tests:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _Pickler.pack(function)
    finally:
        for module in tests:
            cloudpickle.unregister_pickle_by_value(module)


def pack_result(value: object) -> bytes:
    """The caller has no devices, so tensors come back on the CPU."""
    return _ResultPickler.pack(value)


def _is_test_module(name: str, module: object) -> bool:
    """pytest rewrites its plugins too, but those are installed."""
    members = vars(module) if type(module) is type(sys) else {}
    file = members.get("__file__") or ""
    return (
        "@pytest_ar" in members
        and members.get("__name__") == name
        and not name.startswith("manyrank.")
        and "-packages/" not in file
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    @classmethod
    def pack(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        # From 3.1.3 on, cloudpickle drops the name of the code's file, which findings need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _ResultPickler(_Pickler):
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
