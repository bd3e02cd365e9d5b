"""Tracks all patchers of monkeypatch and unittest.mock, since neither keeps a list of them."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pytest

from manyrank.marker.contents import Missing
from manyrank.marker.patches import Change
from manyrank.marker.plugins import is_defined_in

_CLASSES: tuple[Any, ...] = (pytest.MonkeyPatch, mock._patch, mock._patch_dict)


class Patchers:
    """Searches the heap once, since that is slow, and notes each new patcher until close()."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary(
            {id(one): one for one in gc.get_referrers(*_CLASSES) if type(one) in _CLASSES}
        )
        self._early = weakref.WeakValueDictionary(self._known)
        self._constructors = {kind: kind.__init__ for kind in _CLASSES}
        for kind, construct in self._constructors.items():
            kind.__init__ = self._noting(construct)

    def close(self) -> None:
        for kind, construct in self._constructors.items():
            kind.__init__ = construct

    def changes(self, plugins: set[str]) -> Iterator[Change]:
        """The patches in force, but for those that `plugins` made at startup.

        Those need the plugin's configuration, which a rank does not have.
        """
        for key, patcher in list(self._known.items()):
            for change in _changes_by(patcher):
                if not (key in self._early and is_defined_in(plugins, change.value())):
                    yield change

    def _noting(self, construct: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(construct)
        def construct_and_note(patcher: object, /, *args: Any, **options: Any) -> None:
            construct(patcher, *args, **options)
            self._known[id(patcher)] = patcher

        return construct_and_note


def _changes_by(patcher: Any) -> Iterator[Change]:
    if isinstance(patcher, pytest.MonkeyPatch):
        yield from (Change(*entry) for entry in patcher._setattr)
        yield from (Change(*entry, is_item=True) for entry in patcher._setitem)
    elif hasattr(patcher, "temp_original"):
        yield Change(patcher.target, patcher.attribute, patcher.temp_original)
    elif (before := getattr(patcher, "_original", None)) is not None:
        for key in [*patcher.values, *(before if patcher.clear else ())]:
            yield Change(patcher.in_dict, key, before.get(key, Missing), is_item=True)
