"""Changes to imported modules, which a rank would otherwise miss since it imports them afresh."""

import contextlib
import importlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from manyrank.launch.forkserver.packing import is_test_module
from manyrank.marker.contents import Contents, Missing, is_mutable
from manyrank.marker.modules import has_no_loader, is_stub, is_users, own_modules


@dataclass(frozen=True)
class Change:
    """An attribute or item of an object in pytest's process that no longer holds `original`."""

    owner: Any
    key: Any
    original: Any = Missing
    is_item: bool = False

    def value(self) -> Any:
        if self.is_item:
            return self.owner.get(self.key, Missing)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.key, Missing)
        return getattr(self.owner, self.key, Missing)


@dataclass(frozen=True)
class Place:
    """Names the attribute or item of a Change, in a form that a rank can look up."""

    module: str
    path: tuple[str, ...]  # the attributes that lead from the module to the owner
    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        owner = ".".join((self.module, *self.path))
        return f"{owner}[{self.key!r}]" if self.is_item else f"{owner}.{self.key}"

    def is_shared_by_threads(self) -> bool:
        return not is_users(self.module) and str(self) not in ("sys.stdout", "sys.stderr")

    def owner(self) -> Any:
        owner: Any = importlib.import_module(self.module)
        for name in self.path:
            owner = getattr(owner, name)
        return owner

    def original(self) -> Any:
        """The unpatched value in a rank, even if another rank's thread has applied the patch."""
        owner = self.owner()
        if _users[id(owner), self.key]:
            held = _originals[id(owner), self.key]
            return held.__get__(None, owner) if type(held) in (staticmethod, classmethod) else held
        return owner[self.key] if self.is_item else getattr(owner, self.key)

    @contextlib.contextmanager
    def patched(self, value: object) -> Iterator[None]:
        """Applies the patch in a rank. Among threads, the last to leave restores the original."""
        owner = self.owner()
        spot = id(owner), self.key
        if not _users[spot]:
            _originals[spot] = Change(owner, self.key, is_item=self.is_item).value()
        self._put(owner, value)
        _users[spot] += 1
        try:
            yield
        finally:
            _users[spot] -= 1
            if not _users[spot]:
                self._put(owner, _originals[spot])

    def _put(self, owner: Any, value: object) -> None:
        if value is Missing:
            with contextlib.suppress(KeyError, AttributeError):
                owner.pop(self.key) if self.is_item else delattr(owner, self.key)
        elif self.is_item:
            owner[self.key] = value
        else:
            setattr(owner, self.key, value)


_originals: dict[tuple[int, Any], Any] = {}
_users: Counter[tuple[int, Any]] = Counter()


def stubs_among(changes: Iterable[Change]) -> set[int]:
    """The ids of the modules that were made by hand and put into sys.modules."""
    entries = [change.value() for change in changes if change.owner is sys.modules]
    return {id(module) for module in entries if has_no_loader(module)}


def locate(changes: Iterable[Change], stubs: set[int]) -> dict[Place, Change]:
    """Finds the place of each change.

    An object that no module holds is left out: a rank can only get a copy of it, which is already
    patched.
    """
    wanted = [
        change for change in changes if _may_be_global(change.owner) and not _is_import(change)
    ]
    paths = _paths_to({id(change.owner): change.owner for change in wanted}, stubs)
    found: dict[Place, Change] = {}
    for change in wanted:
        if id(change.owner) in paths and change.value() is not change.original:
            found.setdefault(Place(*paths[id(change.owner)], change.key, change.is_item), change)
    return found


def globals_among(copied: dict[int, Any]) -> dict[Place, Any]:
    """The globals of the user's modules whose values were copied for the test.

    After `from library import REGISTRY`, the test and the library must share one object in a rank
    too.
    """
    return {
        Place(module.__name__, (), name): value
        for module in own_modules()
        for name, value in vars(module).items()
        if id(value) in copied and is_mutable(value) and not name.startswith("__")
    }


def made_before_imports(changes: dict[Place, Change]) -> list[Place]:
    """New entries of sys.modules that one of the user's modules may have imported since."""
    order = {name: index for index, name in enumerate(list(sys.modules))}
    last = max((order[module.__name__] for module in own_modules()), default=-1)
    return [
        place
        for place, change in changes.items()
        if change.owner is sys.modules and not isinstance(change.original, ModuleType)
        if order.get(change.key, last) < last
    ]


def _is_import(change: Change) -> bool:
    """Whether the change only adds a user's module to sys.modules. A rank imports that itself."""
    return change.owner is sys.modules and any(
        module is change.value() and module.__name__ == change.key for module in own_modules()
    )


def _may_be_global(owner: Any) -> bool:
    """Whether a patch of `owner` may have to be repeated in a rank.

    The environment is sent with every job, and pytest's own patches are of no use there.
    """
    home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
    return owner is not os.environ and str(home).partition(".")[0] not in ("pytest", "_pytest")


def _paths_to(owners: dict[int, Any], stubs: set[int]) -> dict[int, tuple[str, tuple[str, ...]]]:
    """For each owner's id, a module and the attributes that lead from it to the owner.

    It searches every module's globals, and two attributes deeper in the user's own modules.
    """
    found: dict[int, tuple[str, tuple[str, ...]]] = {}
    if not owners:
        return found
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
        and name != "__main__"
        and not is_test_module(name, module)
        and not is_stub(module)
        and id(module) not in stubs
    }
    found = {id(module): (name, ()) for name, module in modules.items() if id(module) in owners}

    def search(name: str, path: tuple[str, ...], members: dict[str, Any], depth: int) -> None:
        if depth or not owners.keys().isdisjoint(map(id, members.values())):
            for key, value in members.items():
                if id(value) in owners:
                    found.setdefault(id(value), (name, (*path, key)))
                if depth and is_settings_holder(value):
                    search(name, (*path, key), Contents.of(value).attributes, depth - 1)

    # A class is first looked for in the module that defines it, so that a rank imports less.
    homes = [str(getattr(owner, "__module__", "")) for owner in owners.values()]
    for name in [*(home for home in homes if home in modules), *modules]:
        if len(found) < len(owners):
            search(name, (), dict(vars(modules[name])), 2 * is_users(name))
    return found


def is_settings_holder(value: Any) -> bool:
    """Whether the value is a class of the user's, an instance of one, or a plain namespace."""
    kind = value if issubclass(type(value), type) else type(value)
    return is_users(kind.__module__) or (kind is not value and kind.__name__.endswith("Namespace"))
