"""Keeps the list of patchers that neither monkeypatch nor unittest.mock keeps."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pytest

from manyrank.marker.contents import Missing
from manyrank.marker.patches import Change

_CLASSES: tuple[Any, ...] = (pytest.MonkeyPatch, mock._patch, mock._patch_dict)


class Patchers:
    """Searches the heap once, since that is slow, and notes each new patcher until close()."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary(
            {id(one): one for one in gc.get_referrers(*_CLASSES) if type(one) in _CLASSES}
        )
        self._constructors = {kind: kind.__init__ for kind in _CLASSES}
        for kind, construct in self._constructors.items():
            kind.__init__ = self._noting(construct)

    def close(self) -> None:
        for kind, construct in self._constructors.items():
            kind.__init__ = construct

    def changes(self) -> Iterator[Change]:
        for one in list(self._known.values()):
            if isinstance(one, pytest.MonkeyPatch):
                yield from (Change(*entry) for entry in one._setattr)
                yield from (Change(*entry, is_item=True) for entry in one._setitem)
            elif hasattr(one, "temp_original"):
                yield Change(one.target, one.attribute, one.temp_original)
            elif (before := getattr(one, "_original", None)) is not None:
                for key in [*one.values, *(before if one.clear else ())]:
                    yield Change(one.in_dict, key, before.get(key, Missing), is_item=True)

    def _noting(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def construct_and_note(patcher: object, /, *args: Any, **options: Any) -> None:
            construct(patcher, *args, **options)
            self._known[id(patcher)] = patcher

        return construct_and_note
