"""What an object holds directly: read, compared, and put back in place."""

import contextlib
import functools
import io
import logging
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from types import (
    BuiltinMethodType,
    FunctionType,
    GenericAlias,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any

from manyrank.marker.modules import is_users

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)
_CODE = (type, ModuleType, FunctionType, BuiltinMethodType, GenericAlias, UnionType)
_VALUES = (*_IMMUTABLE, *_CODE, tuple, frozenset, range, slice, Enum, Number, logging.Logger)
_MODULES_OF_VALUES = (
    "__future__ datetime ipaddress re torch._ops typing typing_extensions uuid zoneinfo".split()
)
_LIBRARY_VALUES = [
    ("pathlib", "PurePath"),
    *(("numpy", name) for name in ("dtype", "generic", "ufunc")),
    *(("torch", name) for name in ("device", "dtype", "layout", "memory_format", "qscheme")),
]


class Missing:
    """Stands for an attribute or item that does not exist."""


@dataclass(frozen=True)
class Contents:
    items: list[Any] | None  # for a dict, its keys and values in turn
    data: Any  # of a tensor, an array or a buffer, as plain values
    attributes: dict[str, Any]

    @classmethod
    def of(cls, value: Any) -> "Contents":
        return cls(_items(value), _data(value), _attributes(value))

    def since(self, old: "Contents") -> "Contents | None":
        """The part of these contents that differs from `old`, or None if nothing does."""
        now, then = self.items or [], old.items or []
        has_same_items = len(now) == len(then) and all(map(_is_same, now, then))
        change = Contents(
            None if has_same_items else self.items,
            None if self.data == old.data else self.data,
            changed(old.attributes, self.attributes),
        )
        is_empty = change.items is None and change.data is None and not change.attributes
        return None if is_empty else change

    def put_into(self, value: Any) -> None:
        if self.items is not None:
            _put_items(value, self.items)
        if self.data is not None:
            _put_data(value, self.data)
        for name, held in self.attributes.items():
            _put_attribute(value, name, held)


def changed(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    removed = dict.fromkeys(old.keys() - new.keys(), Missing)
    return removed | {k: v for k, v in new.items() if not _is_same(v, old.get(k, Missing))}


def is_mutable(value: object) -> bool:
    """Whether a copy of the value could come to differ from it.

    False for code, and for values like a device or a path.
    """
    kind = type(value)  # isinstance would believe a mock's __class__
    if issubclass(kind, _VALUES) or kind.__module__ in _MODULES_OF_VALUES:
        return False
    if any(_is_a(value, module, name) for module, name in _LIBRARY_VALUES):
        return False
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return not is_frozen or any(map(is_mutable, _attributes(value).values()))


def reachable(roots: Iterable[object], without: object = None) -> dict[int, Any]:
    """The objects that `roots` lead to, by id.

    The search stops at modules, at installed classes and functions, and at pytest's objects.
    """
    found: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in found or value is without or _is_boundary(value):
            continue
        found[id(value)] = value
        if type(value) in (MethodType, BuiltinMethodType):
            waiting += [getattr(value, name, None) for name in ("__self__", "__func__")]
        elif type(value) is functools.partial:
            waiting += [value.func, value.args, value.keywords]
        else:
            waiting += [type(value), *(_items(value) or ()), *_attributes(value).values()]
    return found


def _is_boundary(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return not is_users(value.__module__)
    if kind is FunctionType:
        return not (is_users(value.__module__) or "<locals>" in value.__qualname__ or vars(value))
    is_pytests = str(kind.__module__).startswith(("_pytest.", "pluggy."))
    return kind in _IMMUTABLE or is_pytests or issubclass(kind, ModuleType | logging.Logger)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _IMMUTABLE and one == other)


def _is_a(value: object, module: str, name: str) -> bool:
    return module in sys.modules and issubclass(type(value), getattr(sys.modules[module], name))


def _items(value: Any) -> list[Any] | None:
    if issubclass(type(value), dict):
        return [part for pair in value.items() for part in pair]
    is_container = issubclass(type(value), list | set | deque | tuple | frozenset)
    return list(value) if is_container else None


def _put_items(value: Any, items: list[Any]) -> None:
    value.clear()
    if isinstance(value, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            value[key] = item
    elif isinstance(value, set):
        value.update(items)
    else:
        value.extend(items)


def _data(value: Any) -> Any:
    if _is_a(value, "torch", "Tensor") and not value.is_meta:
        grad = value.grad if value.is_leaf else None
        return value.tolist(), None if grad is None else grad.tolist()
    if _is_a(value, "numpy", "ndarray") or type(value) is bytearray:
        return list(value) if type(value) is bytearray else value.tolist()
    return value.getvalue() if type(value) in (io.StringIO, io.BytesIO) else None


def _put_data(value: Any, data: Any) -> None:
    if _is_a(value, "torch", "Tensor"):
        value.data = value.new_tensor(data[0])
        value.grad = None if data[1] is None else value.new_tensor(data[1])
    elif isinstance(value, io.IOBase):
        value.truncate(value.seek(0))
        value.write(data)
    else:
        value[slice(None) if type(value) is bytearray else ...] = data


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes by name. For a function, they include the variables of its closure."""
    kind, found = type(value), {}
    if issubclass(kind, type | ModuleType):
        return {name: held for name, held in vars(value).items() if not name.startswith("__")}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _put_attribute(value: Any, name: str, held: object) -> None:
    if type(value) is FunctionType and name in value.__code__.co_freevars:
        assert value.__closure__
        value.__closure__[value.__code__.co_freevars.index(name)].cell_contents = held
        return
    # This goes round the __setattr__ of mocks, frozen dataclasses and torch.nn.Module.
    base: Any = type if issubclass(type(value), type) else object
    if held is Missing:
        base.__delattr__(value, name)
    else:
        base.__setattr__(value, name, held)
