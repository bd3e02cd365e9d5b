"""Knows every torch.optim optimizer, and calls back around each of its updates."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from manyrank.torch_compat.registry import Patches
from manyrank.training import hooks

Callback = Callable[[Optimizer, list[Tensor]], None]

PATCHES = Patches("parity and the checks of training must see each optimizer, and its updates")

_watchers: list[tuple[Callback, Callback]] = []


class _ThreadState(threading.local):
    is_stepping = False

    def __init__(self) -> None:
        self.created: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


_thread = _ThreadState()


def watch_steps(
    before: Callable[[list[Tensor]], None], after: Callable[[list[Tensor]], None]
) -> None:
    """Like watch_updates(), for callbacks that take only the tensors."""
    watch_updates(lambda _, tensors: before(tensors), lambda _, tensors: after(tensors))


def watch_updates(before: Callback, after: Callback) -> None:
    """`before` sees the gradients that the update uses: after the user's hooks and closure."""
    if not _watchers:
        PATCHES.apply()
    _watchers.append((before, after))


def alive() -> list[Optimizer]:
    """Those that this thread has made since steps are watched, the oldest first."""
    return list(_thread.created.values())


def updating() -> list[Optimizer]:
    """Those of alive() that do not merely wrap others."""
    return [one for one in alive() if not _wraps_others(one)]


def _noting(create: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(create)
    def create_and_note(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _thread.created[id(optimizer)] = optimizer

    return hooks.never_compiled(create_and_note, with_callees=False)


PATCHES.derive("torch.optim.Optimizer.__init__", _noting)


@PATCHES.edit("torch.optim")
def _watch_own_classes(optim: Any) -> None:
    """PyTorch hooks a class when it is first instantiated, which a base class may never be."""
    for kind in vars(optim).values():
        if _is_concrete(kind) and "step" in vars(kind):
            kind.step = _watched(kind.step)


def _watch_other_classes(add_hooks: Callable[..., Any]) -> Any:
    def watch_and_hook(step: Callable[..., Any]) -> Any:
        return add_hooks(step if hasattr(step, "is_watched") else _watched(step))

    return staticmethod(watch_and_hook)


PATCHES.derive("torch.optim.Optimizer.profile_hook_step", _watch_other_classes)


def _watched(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def watched_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.is_stepping or _delegates(optimizer, step):
            return step(optimizer, *args, **kwargs)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        closure = args[0] if args else kwargs.get("closure")
        begun = False

        def begin(*given: Any) -> Any:
            nonlocal begun
            loss = closure(*given) if callable(closure) else None
            if not begun:
                begun = True
                for before, _ in _watchers:
                    before(optimizer, tensors)
            return loss

        if not callable(closure):
            begin()
        elif args:
            args = (begin, *args[1:])
        else:
            kwargs["closure"] = begin
        _thread.is_stepping = True
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            _thread.is_stepping = False
        for _, after in _watchers if begun else ():
            after(optimizer, tensors)
        return result

    watched_step.is_watched = True  # type: ignore[attr-defined]
    return watched_step


def _is_concrete(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer


def _delegates(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether this step leaves the update to another, perhaps after reducing the gradients."""
    if _wraps_others(optimizer):
        return True
    code = getattr(inspect.unwrap(step), "__code__", None)
    has_parent = any(map(_is_concrete, type(optimizer).__mro__[1:]))
    return has_parent and code is not None and "step" in code.co_names


def _wraps_others(optimizer: Optimizer) -> bool:
    return any(map(_holds_optimizer, vars(optimizer).values()))


def _holds_optimizer(value: Any) -> bool:
    items: Iterable[Any] = [value]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
    return isinstance(next(iter(items), None), Optimizer)
