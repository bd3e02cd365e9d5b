"""Pickles a test's objects in several parts that share their objects."""

import io
import os
import pickle
import sys
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import pytest

from manyrank.launch.forkserver.packing import FunctionPickler
from manyrank.marker.modules import is_stub
from manyrank.marker.patches import Place

_PYTESTS_OWN = (pytest.CaptureFixture, pytest.LogCaptureFixture, pytest.FixtureRequest, pytest.Item)


class Packer(FunctionPickler):
    """`references` maps the ids of objects that the other side has already to their names there.

    `by_value` has the ids of modules and functions whose names mean something else in a rank.
    """

    def __init__(self, references: dict[int, Any], by_value: Collection[int] = ()) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._references = references | {id(sys.modules): Place("sys", (), "modules")}
        self._by_value = by_value

    def data(self) -> bytes:
        return self._file.getvalue()

    def copied(self) -> dict[int, Any]:
        """The objects of all parts so far, by id."""
        return {key: value for key, (_, value) in self.memo.copy().items()}

    def persistent_id(self, value: object) -> Any:
        return self._references.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, _PYTESTS_OWN):
            raise TypeError(f"a {kind.__name__} belongs to pytest's own process")
        if value is os.environ:
            return getattr, (os, "environ")
        if is_stub(value) or (id(value) in self._by_value and issubclass(kind, ModuleType)):
            members = {k: v for k, v in vars(value).items() if k != "__builtins__"}
            return _new_module, (kind,), (members, {}), None, None, _fill
        # Each mock has a class of its own, and answers to any name that pickle asks for.
        if issubclass(kind, mock.NonCallableMock):
            state = vars(value), {k: v for k, v in vars(kind).items() if k != "__module__"}
            return _new_mock, (kind.__name__, kind.__bases__), state, None, None, _fill
        if kind is mock._Call:
            return _new_call, (tuple(value),), (vars(value), {}), None, None, _fill
        return super().reducer_override(value)

    def _function_reduce(self, function: FunctionType) -> Any:
        if id(function) in self._by_value:
            return self._dynamic_function_reduce(function)
        return super()._function_reduce(function)


class ChangePacker(Packer):
    """Pickles equal changes to equal bytes, whichever rank and device they are on."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if issubclass(type(value), torch.Tensor):
            return _new_tensor, (value.tolist(), value.dtype, tuple(value.shape))
        return super().reducer_override(value)


class Unpacker(pickle.Unpickler):
    """Loads a Packer's parts. It resolves a reference as a Place, or as an index into `known`."""

    def __init__(self, data: bytes, known: list[Any] | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known or []

    def persistent_load(self, reference: Place | int) -> Any:
        return reference.original() if isinstance(reference, Place) else self._known[reference]


def _new_module(kind: type[ModuleType]) -> object:
    return ModuleType.__new__(kind)


def _new_mock(name: str, bases: tuple[type, ...]) -> object:
    return object.__new__(type(name, bases, {}))


def _new_call(parts: tuple[Any, ...]) -> object:
    return tuple.__new__(mock._Call, parts)


def _fill(value: object, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    own, of_class = state
    object.__getattribute__(value, "__dict__").update(own)
    for name, member in of_class.items():
        setattr(type(value), name, member)


def _new_tensor(values: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)
