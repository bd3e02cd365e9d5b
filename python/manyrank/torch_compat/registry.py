"""The one way in which manyrank changes torch, so that no change goes stale in silence.

A module declares its patches when it is imported, and applies them later:

    PATCHES = Patches("why this group of patches exists")
    PATCHES.replace("torch._C._has_cuda", True)

    @PATCHES.wrap("torch.distributed.barrier", since=(2, 12))
    def _barrier(original, /, *args, **options): ...

    PATCHES.apply()

A patch whose target this torch lacks is a misfit. It is left out, the job gets a notice, and
`manyrank doctor` lists it. Declaring a patch must not need the compiled module, which the doctor
does not load.
"""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from manyrank.findings import MISFIT_NOTICE_START
from manyrank.torch_compat import import_hook
from manyrank.torch_compat.state import is_installed, native

Function = TypeVar("Function", bound=Callable[..., Any])
Release = tuple[int, ...]

RELEASE: Release = tuple(map(int, torch.__version__.split(".")[:2]))
NEWEST_TESTED: Release = (2, 16)

# It declares the functions of a CUDA build, even in a CPU build.
C_STUB = "_C/__init__.pyi"
# For a kernel that autograd should differentiate through, in place of the op's own formula.
THROUGH_AUTOGRAD = ("AutogradCUDA", "CUDA")

# The report merges notices that have one text, so this names no patch: processes apply different
# ones.
MISFIT_NOTICE = (
    f"{MISFIT_NOTICE_START} torch {torch.__version__}, so this run may be wrong:"
    " `manyrank doctor` lists them"
)

_groups: list["Patches"] = []
_notices: set[str] = set()


@dataclass(frozen=True)
class Patch:
    """The fields after `action` are the options that every method of Patches takes."""

    target: str  # a dotted name, or "aten::op" for a kernel
    action: Callable[..., object]  # takes this patch, and the arguments of Patches.apply
    reason: str
    also: str = ""  # a second name under which torch keeps the same object
    since: Release = (0,)  # the first release to patch
    until: Release = (sys.maxsize,)  # the last release to patch
    named_in: str = ""  # for an addition: the file in torch's folder that refers to it

    @property
    def is_for_this_release(self) -> bool:
        return self.since <= RELEASE <= self.until

    def locate(self) -> tuple[Any, str]:
        """The object that has the target as an attribute, and the attribute's name."""
        return _locate(self.target)

    def get(self) -> Any:
        return getattr(*self.locate())

    def set(self, value: object) -> None:
        for name in filter(None, (self.target, self.also)):
            setattr(*_locate(name), value)

    def has_target(self) -> bool:
        """An addition needs only the module or class that it is added to."""
        if "::" in self.target:
            return bool(torch._C._dispatch_has_kernel(self.target))
        try:
            places = [_locate(name) for name in filter(None, (self.target, self.also))]
        except ImportError:
            return False
        return bool(self.named_in) or all(hasattr(*place) for place in places)

    def is_stale_addition(self) -> bool:
        """Reads torch's source, which is too slow for every start."""
        name = self.target.rpartition(".")[2]
        return bool(self.named_in) and name not in _words_in(self.named_in)


class Patches:
    """Patches that are applied together. `reason` holds for each that does not give its own.

    With `after_import`, apply() waits until the program imports that module. The docstring of a
    decorated function is its patch's reason.
    """

    def __init__(self, reason: str, *, after_import: str = "") -> None:
        self._reason, self._after_import = reason, after_import
        self._patches: list[Patch] = []
        _groups.append(self)

    def replace(self, target: str, value: object, **options: Any) -> None:
        self._declare(target, lambda patch, *_: patch.set(value), options)

    def add(self, target: str, value: object, named_in: str = C_STUB, **options: Any) -> None:
        """Like replace(), for a name that only a CUDA build has."""
        self.replace(target, value, named_in=named_in, **options)

    def derive(self, target: str, make: Callable[..., object], **options: Any) -> None:
        """Replaces the target with `make(original)`."""
        self._declare(target, lambda patch, *given: patch.set(make(*given, patch.get())), options)

    def wrap(self, target: str, **options: Any) -> Callable[[Function], Function]:
        """Calls of the target go to the decorated function, with the original before the rest."""

        def declare(function: Function) -> Function:
            self.derive(
                target, functools.partial(_wrapped, function), **_reason_from(function) | options
            )
            return function

        return declare

    def edit(self, target: str, **options: Any) -> Callable[[Function], Function]:
        """The decorated function is given the target, to change it in place."""

        def declare(function: Function) -> Function:
            self._declare(
                target,
                lambda patch, *given: function(*given, patch.get()),
                _reason_from(function) | options,
            )
            return function

        return declare

    def call(self, target: str, *args: object, **options: Any) -> None:
        """Calls a function of torch that has a lasting effect."""
        self._declare(target, lambda patch, *_: patch.get()(*args), options)

    def kernel(
        self, op: str, keys: tuple[str, ...] = ("CUDA",), **options: Any
    ) -> Callable[[Function], Function]:
        """The decorated function becomes the aten op's kernel for these dispatch keys."""

        def declare(function: Function) -> Function:
            def register(*_: object) -> None:
                for key in keys:
                    _aten_library().impl(op, function, key, allow_override=True)

            self._declare(f"aten::{op}", register, options)
            return function

        return declare

    def variable(self, target: str, **options: Any) -> Patch:
        """For a global of torch that is written more than once, through the result."""
        return self._declare(target, lambda *_: None, options)

    def apply(self, *given: object) -> None:
        """`given` comes first in every call of the functions of derive(), wrap() and edit()."""
        if self._after_import:
            import_hook.after_import(self._after_import, lambda _: self._apply_now(given))
        else:
            self._apply_now(given)

    def in_force(self) -> list[Patch]:
        """Those for this release. None if they are for another package, and that is absent."""
        package = self._after_import.partition(".")[0]
        if package and not sys.modules.get(package) and not importlib.util.find_spec(package):
            return []
        return [patch for patch in self._patches if patch.is_for_this_release]

    def _declare(self, target: str, action: Callable[..., object], options: Any) -> Patch:
        self._patches.append(Patch(target, action, **{"reason": self._reason} | options))
        return self._patches[-1]

    def _apply_now(self, given: tuple[object, ...]) -> None:
        for patch in self.in_force():
            if fits := patch.has_target():
                patch.action(patch, *given)
            # For the tested releases, the tests have read torch's source.
            if not fits or (RELEASE > NEWEST_TESTED and patch.is_stale_addition()):
                _notices.add(MISFIT_NOTICE)
        if is_installed() and native().has_joined():
            post_notices()


def declared() -> list[Patch]:
    """The patches for this torch, of all modules that have been imported."""
    return [patch for group in _groups for patch in group.in_force()]


def misfits() -> list[str]:
    """A line for each declared patch that does not fit this torch, whether applied or not."""
    patches, lines = declared(), []
    additions = {patch.target for patch in patches if patch.named_in}
    for patch in patches:
        if not patch.has_target() and (patch.named_in or patch.target not in additions):
            names = " or ".join(filter(None, (patch.target, patch.also)))
            lines.append(f"{names} is missing ({patch.reason})")
        elif patch.is_stale_addition():
            lines.append(f"{patch.target} is not named in torch/{patch.named_in} ({patch.reason})")
    return lines


def untested_release() -> str:
    """What to say if this torch is newer than any that was tested, and otherwise nothing."""
    if RELEASE <= NEWEST_TESTED:
        return ""
    tested = ".".join(map(str, NEWEST_TESTED))
    return f"torch {torch.__version__} is newer than {tested}, the last one tested with manyrank"


def post_notices() -> None:
    """Tells the job what does not fit. If there is anything, this process connects to the job."""
    if RELEASE > NEWEST_TESTED and native().unknown_listed_ops():
        _notices.add(MISFIT_NOTICE)
    for text in filter(None, (untested_release(), *_notices)):
        with contextlib.suppress(RuntimeError):  # this thread is no rank, or the job is gone
            native().notice(text)


def _locate(target: str) -> tuple[Any, str]:
    path, _, name = target.rpartition(".")
    return _find(path), name


def _find(path: str) -> Any:
    """Raises ImportError if there is nothing of that name."""
    # Modules come first: torch.distributed.rendezvous is also the name of a function.
    if path in sys.modules:
        return sys.modules[path]
    if "." in path and hasattr(*(place := _locate(path))):
        return getattr(*place)
    return importlib.import_module(path)


def _wrapped(function: Callable[..., Any], *leading: Any) -> Callable[..., Any]:
    """The last of `leading` is the original."""

    @functools.wraps(leading[-1])
    def wrapper(*args: Any, **options: Any) -> Any:
        return function(*leading, *args, **options)

    return wrapper


def _reason_from(function: Callable[..., Any]) -> dict[str, str]:
    """The option that gives the function's docstring as the reason, if it has one."""
    return {"reason": function.__doc__.partition("\n")[0].rstrip(".")} if function.__doc__ else {}


@functools.cache
def _aten_library() -> Any:
    """Its kernels stay registered for as long as it lives."""
    return torch.library.Library("aten", "IMPL")


@functools.cache
def _words_in(file: str) -> frozenset[str]:
    path = Path(torch.__file__).parent / file
    return frozenset(re.findall(r"\w+", path.read_text("utf-8")) if path.exists() else ())
